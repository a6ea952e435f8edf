"""What a selection must keep whatever the request matches, and what a kept line must bring with it.

S units (sentences or lines).
"""

import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate, groupby
from typing import NamedTuple

import torch
from torch import Tensor

from ...common.tensor_ops import get_span_indices
from .prompt_parser import SHORT_TURN, Prompt, Turn

_ORDER = (
    r"always|never|only|do not|don't|please|reply|respond|answer|say|use|keep|write|give|cite|quote|avoid|ignore|omit"
    r"|include|mention|remember|assume|treat|output|format|explain|refuse|make sure|be (?:brief|concise|polite)"
    r"|antworte|réponds|répondez|responde|отвечай|ответь"
)
RULE = re.compile(
    rf"\A[-*\d.) ]*(?:(?:note|important|rule|instructions?): |if [^,]+, )?(?:{_ORDER})\b(?! *[=(])"
    r"|\b(?:you|(?:your|the|each|all) (?:repl(?:y|ies)|answers?|responses?|output)) (?:must|should|may not|needs? to)\b"
    r"|\Ayou are an? |请|不要",
    re.IGNORECASE,
)
CORRECTION = re.compile(r"\b(?:amend|supersede|correction|erratum|is (?:now|hereby|replaced|deleted)\b)", re.IGNORECASE)
TOOL_DEFINITION = re.compile(r'\{\s*"type":\s*"function"')
HEADING = re.compile(r"(#{1,6}) ")
TABLE_ROW = re.compile(r"[^|]*\|[^|]*\||\s*[^\t\s][^\t]*\t|[^,;]*[,;](?=\S)[^,;]*[,;]\S|[^\s,;]+[,;][^\s,;]+\Z")
TABLE_RULER = re.compile(r"[-|:+= ]+\Z")
LIST_ITEM = re.compile(r"\s*(?:[-*•]|\(?(?:\d{1,3}|[a-z]|[ivx]{2,4})[.)])\s")

MIN_TABLE_ROWS = 3
# In characters.
MAX_RULE, MAX_CAPTION, MAX_WHOLE_BLOCK = 300, 120, 800
# Of the room: what may be kept whatever the request matches, and of that, what is only guessed from its wording.
STANDING_SHARE, RULES_SHARE, CORRECTIONS_SHARE = 0.8, 0.4, 0.2
# A header goes just before the line that needs it, and the rest of a list or block just after.
BEFORE, AFTER = 1.001, 0.999


class _Text:
    """The prompt's text, and the units that any stretch of it lies in."""

    def __init__(self, prompt: Prompt) -> None:
        self.prompt, self.whole = prompt, "".join(prompt.unit_texts)
        self.stops = list(accumulate(map(len, prompt.unit_texts)))
        self.unit_of_token = get_span_indices(prompt.units)

    def units(self, start: int, stop: int) -> range:
        return range(bisect_right(self.stops, start), bisect_left(self.stops, stop) + 1)

    def units_of(self, turn: Turn) -> range:
        if turn.content.start >= turn.content.stop:
            return range(0)
        return range(int(self.unit_of_token[turn.content.start]), int(self.unit_of_token[turn.content.stop - 1]) + 1)


def standing_units(prompt: Prompt, sizes: Tensor, room: int) -> Tensor:
    """[S]: tool definitions, instructions, the user's short turns, the newest tool result, and corrections.

    They are taken in that order, each whole or not at all, as far as there is room.
    """
    text, costs = _Text(prompt), ((sizes + 1) * ~prompt.protected[prompt.units]).tolist()
    taken: set[int] = set()

    def take(candidates: Iterator[range] | list[range], share: float = 1.0) -> None:
        left = min(STANDING_SHARE * room - sum(costs[unit] for unit in taken), share * room)
        for units in candidates:
            if (cost := sum(costs[unit] for unit in units if unit not in taken)) <= left:
                taken.update(units)
                left -= cost

    newest_first = prompt.turns[::-1]
    users = [turn for turn in newest_first if turn.role == "user"]
    take(_tool_definitions(text))
    take(_worded_as(RULE, text), RULES_SHARE)
    take([text.units_of(turn) for turn in users if prompt.tokens.widths[turn.content].sum() <= SHORT_TURN])
    for result in [text.units_of(turn) for turn in newest_first if turn.role == "tool"][:1]:
        take([result[-1:], result[:1], result])  # an error stands at either end
    take(_worded_as(CORRECTION, text), CORRECTIONS_SHARE)
    return torch.zeros_like(sizes, dtype=torch.bool).index_fill(0, sizes.new_tensor(sorted(taken)), True)


def _tool_definitions(text: _Text) -> Iterator[range]:
    """Some templates, such as Llama 3's, put them in the user's turn, after a paragraph or two that introduce them."""
    is_first = True
    for found in TOOL_DEFINITION.finditer(text.whole):
        with suppress(ValueError, RecursionError):
            units = text.units(found.start(), json.JSONDecoder().raw_decode(text.whole, found.start())[1])
            yield units
            if is_first:
                is_first, turns = False, map(text.units_of, text.prompt.turns)
                yield from (range(turn.start, units.start) for turn in turns if units.start in turn[:8])


def _worded_as(wording: re.Pattern[str], text: _Text) -> list[range]:
    """Those nearest to an end of their turn come first. What a story's people say does not count."""
    prompt, found = text.prompt, []
    is_quoted = prompt.quoted[prompt.units].tolist()
    for units in (text.units_of(turn) for turn in prompt.turns if turn.role in ("system", "user")):
        for unit in units:
            sentence = prompt.unit_texts[unit].strip()
            if len(sentence) <= MAX_RULE and not is_quoted[unit] and wording.search(sentence):
                found.append((min(unit - units.start, units.stop - unit), unit))
    return [range(unit, unit + 1) for _, unit in sorted(found)]


class _Line(NamedTuple):
    text: str
    start: int  # of its first character that is not a space
    stop: int


class _Link(NamedTuple):
    """If any unit of some lines is kept, those of other lines should be too."""

    kept: tuple[_Line, _Line]  # the first and the last
    brought: tuple[_Line, _Line]
    weight: float


def with_context(prompt: Prompt, priority: Tensor) -> Tensor:
    """A row brings its table's header and heading, and an item its list or indented block."""
    text, lines = _Text(prompt), []
    # A turn's header may share a line with its text.
    for units in filter(None, map(text.units_of, prompt.turns)):
        start = text.stops[units.start - 1] if units.start else 0
        for line in text.whole[start : text.stops[units[-1]]].split("\n"):
            lines.append(_Line(line.rstrip(), start + len(line) - len(line.lstrip()), start + len(line.rstrip())))
            start += len(line) + 1
        lines.append(_Line("", start, start))

    own = priority.tolist()
    raised = list(own)
    for kept, brought, weight in (*_table_links(lines), *_list_links(lines), *_block_links(lines)):
        claim = weight * max((own[unit] for unit in text.units(kept[0].start, kept[1].stop)), default=0)
        for unit in text.units(brought[0].start, brought[1].stop) if claim else ():
            raised[unit] = max(raised[unit], claim)
    return priority.new_tensor(raised)


def _runs(lines: list[_Line], form: re.Pattern[str]) -> Iterator[tuple[int, list[_Line], _Line | None]]:
    """Each run of adjacent lines of this form: its first line's number, its lines, and the last text above it."""
    number = 0
    for is_run, members in groupby(lines, key=lambda line: bool(form.match(line.text))):
        run = list(members)
        if is_run:
            yield number, run, next((line for line in lines[max(number - 2, 0) : number][::-1] if line.text), None)
        number += len(run)


def _table_links(lines: list[_Line]) -> Iterator[_Link]:
    headings = [number for number, line in enumerate(lines) if HEADING.match(line.text)]
    for number, rows, caption in _runs(lines, TABLE_ROW):
        if len(rows) < MIN_TABLE_ROWS:
            continue
        table, above = (rows[0], rows[-1]), bisect_left(headings, number)
        yield _Link(table, (rows[0], rows[1] if TABLE_RULER.match(rows[1].text) else rows[0]), BEFORE)
        if caption is not None and len(caption.text) <= MAX_CAPTION:
            yield _Link(table, (caption, caption), BEFORE)
        if above:
            yield _Link(table, (lines[headings[above - 1]],) * 2, BEFORE)
        yield from (_Link((row, row), (row, row), 1) for row in rows)  # a long row is several units


def _list_links(lines: list[_Line]) -> Iterator[_Link]:
    for _, items, above in _runs(lines, LIST_ITEM):
        whole = items[0], items[-1]
        if above is not None and above.text.endswith(":"):
            lead = above._replace(start=above.stop - 1)  # its last sentence
            yield _Link(whole, (lead, lead), BEFORE)
            whole = lead, items[-1]
        if len(items) > 1 and whole[1].stop - whole[0].start <= MAX_WHOLE_BLOCK:
            yield _Link(whole, whole, AFTER)


def _block_links(lines: list[_Line]) -> Iterator[_Link]:
    """A block is a line and the deeper ones below it, as in code, YAML and JSON."""
    open_blocks: list[tuple[int, _Line]] = []
    last = None
    for line in (*(line for line in lines if line.text), _Line("", 0, 0)):
        depth = len(line.text) - len(line.text.lstrip())
        while open_blocks and open_blocks[-1][0] >= depth:
            opener = open_blocks.pop()[1]
            if last is not None and opener is not last and opener.text.endswith((":", "{", "[", "(")):
                yield _Link((opener, last), (opener, opener), BEFORE)
                if last.stop - opener.start <= MAX_WHOLE_BLOCK:
                    yield _Link((opener, last), (opener, last), AFTER)
        open_blocks.append((depth, last := line))
