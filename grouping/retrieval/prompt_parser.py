"""Reads a prompt's structure from its ids: its turns, its request, and what must never be grouped.

A short turn is all request. In a long one the request stands before the document, after it, or both, so each end is
judged by its form. When in doubt both ends count: a false request costs a few positions, and a lost one the answer.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...common.tensor_ops import get_span_indices, shift_left, shift_right, sum_by_span
from .sentence_encoder import KnownVectors, SentenceEncoder
from .span_splitting import split_long_spans
from .system_marker import parse_system_marker
from .token_table import Break, Flag, Tokens

# A follow-up leans on the last few turns.
RECENT_TURNS = 4

# Widths, in bytes.
SHORT_LINE = 300
SHORT_TURN = 1000
REACH = 600  # how far into a turn a request's further lines are looked for
MAX_LINES = 12

# In tokens. Sentences are split at 128, so only a single word, such as encoded data, exceeds the second limit.
SPLIT_LINE_TOKENS, MAX_REQUEST_LINE_TOKENS = 128, 512

# Evidence that an end is a request. Wording outweighs shortness, which titles and log lines share.
SHORT, OPENING_WORD, QUESTION = 1.0, 1.5, 2.0


class Turn(NamedTuple):
    role: str
    start: int
    content: slice


@dataclass(frozen=True)
class Prompt:
    """One unpadded prompt. Each tensor has an entry per token."""

    tokens: Tokens
    breaks: Tensor
    wording: Tensor
    protected: Tensor
    system: Tensor  # the system turn's text, but for what would be protected in any turn
    request: Tensor
    conversation: Tensor  # short turns and earlier requests: not the document, but not protected either
    distinct_embeddings: Tensor  # [U, D] in float32; far fewer rows than tokens
    embedding_rows: Tensor
    quoted: Tensor
    turns: list[Turn]
    encoder: SentenceEncoder | None = None
    known_vectors: KnownVectors = field(default_factory=dict)  # from earlier calls; new ones are added

    def __len__(self) -> int:
        return len(self.tokens)

    @cached_property
    def mean_embedding(self) -> Tensor:
        return self.embedding_rows.bincount().float() @ self.distinct_embeddings / len(self)

    @cached_property
    def forced_starts(self) -> Tensor:
        """Where any grouping starts a group: at the first token, and on both sides of a protected one."""
        starts = self.protected | shift_right(self.protected)
        starts[0] = True
        return starts

    @cached_property
    def units(self) -> Tensor:
        """Where the sentences and lines start that are kept, folded or repeated whole."""
        return split_long_spans(self.tokens, (self.breaks >= Break.SENTENCE) | self.forced_starts, self.breaks)

    @cached_property
    def unit_texts(self) -> list[str]:
        return self.tokens.texts(self.units)

    def with_open_system_turn(self) -> "Prompt":
        """The system turn as text like any other, for a document may stand there."""
        return replace(self, protected=self.protected & ~self.system)


def read_prompt(
    tokens: Tokens,
    embed: nn.Module,
    markers: dict[str, list[list[int]]],
    protected: Tensor | None = None,
    request: Tensor | None = None,
) -> Prompt:
    """`protected` adds to the tokens that are never grouped. `request` says where the request is, if known."""
    turns = _find_turns(tokens, markers)
    breaks = tokens.breaks()
    keep = tokens.has(Flag.SPECIAL) if protected is None else tokens.has(Flag.SPECIAL) | protected
    keep[-1] = True  # its logits start the reply
    keep[: turns[0].start] = keep[turns[-1].content.stop :] = True
    system = torch.zeros_like(keep)
    for turn in turns:
        is_begun_reply = turn.role == "assistant" and turn is turns[-1]
        keep[turn.start : turn.content.stop if is_begun_reply else turn.content.start] = True
        system[turn.content] = turn.role == "system"
        breaks[turn.content][:1] = Break.PARAGRAPH

    wording = request_wording(tokens, breaks)
    is_quoted = quoted(tokens, breaks)
    unquoted = wording * ~is_quoted
    found, conversation = torch.zeros_like(keep), torch.zeros_like(keep)
    for turn in turns[-RECENT_TURNS - 2 :]:
        conversation[turn.content] = tokens.widths[turn.content].sum() <= SHORT_TURN
    user_turns = [turn for turn in turns if turn.role == "user"]
    for turn in user_turns[:1] + user_turns[1:][-RECENT_TURNS // 2 - 1 :]:
        asked, beside = find_request(tokens, breaks, wording, unquoted, turn.content)
        for span in asked + beside:
            conversation[span] = True
        if turn is user_turns[-1]:
            for span in asked:
                found[span] = True
    if request is not None and request.any():
        found = request
    # The blank line before the request keeps it apart from the document.
    newline = tokens.has(Flag.NEWLINE)
    keep |= found | (newline & (shift_left(found) | shift_left(newline & shift_left(found))))

    distinct_ids, rows = tokens.ids.unique(return_inverse=True)
    protected, conversation = keep | system, conversation & ~keep & ~system
    embeddings = embed(distinct_ids).float()
    return Prompt(
        tokens, breaks, wording, protected, system & ~keep, found, conversation, embeddings, rows, is_quoted, turns
    )


def find_headers(ids: Tensor, markers: dict[str, list[list[int]]]) -> dict[int, tuple[int, str]]:
    """Maps where each turn's header starts to where it stops, and its role."""
    headers: dict[int, tuple[int, str]] = {}
    for role, patterns in markers.items():
        for pattern in patterns:
            windows = nn.functional.pad(ids, (0, len(pattern)), value=-1).unfold(0, len(pattern), 1)
            for start in (windows == ids.new_tensor(pattern)).all(1).nonzero()[:, 0].tolist():
                # A tool's header may begin with the user's, so the longer one wins.
                headers[start] = max(headers.get(start, (0, "")), (start + len(pattern), role))
    return headers


def _find_turns(tokens: Tokens, markers: dict[str, list[list[int]]]) -> list[Turn]:
    """The turns in order. Text without chat markers is one user turn."""
    headers = find_headers(tokens.ids, markers | {"system": []})
    for marker in markers.get("system", []):
        system_marker = parse_system_marker(marker, tokens.get_token_bytes(marker))
        for start, (stop, role) in find_headers(tokens.ids, {"system": [system_marker.header_ids]}).items():
            header = (system_marker.find_preamble_end(tokens, stop), role)
            headers[start] = max(headers.get(start, header), header)
    if not any(role == "user" for _, role in headers.values()):
        headers.setdefault(0, (0, "user"))

    is_text = ~tokens.has(Flag.SPECIAL | Flag.BLANK)
    starts = sorted(headers)
    turns: list[Turn] = []
    for start, stop in zip(starts, [*starts[1:], len(tokens)], strict=True):
        header_stop, role = headers[start]
        text = is_text[header_stop:stop].nonzero()[:, 0] + header_stop
        content = slice(int(text[0]), int(text[-1]) + 1) if len(text) else slice(stop, stop)
        # The blanks and markers between two turns are template, so they go with the next header.
        turns.append(Turn(role, turns[-1].content.stop if turns else start, content))
    return turns


class Request(NamedTuple):
    asked: list[slice]
    beside: list[slice]  # a short other end: perhaps a title, perhaps a further instruction


class _Line(NamedTuple):
    start: int
    stop: int
    width: int
    is_short: bool  # of the whole line, if this is one of its sentences
    paragraph: int
    wording: float

    @property
    def span(self) -> slice:
        return slice(self.start, self.stop)


def request_wording(tokens: Tokens, breaks: Tensor) -> Tensor:
    """The evidence that each token gives of its sentence asking for something."""
    # A question mark before a closing quote, or inside an address, is the document's own.
    ends_sentence = ~shift_left((breaks < Break.WORD) & ~tokens.has(Flag.BLANK | Flag.SPECIAL))
    question = (tokens.has(Flag.QUESTION_MARK) & ends_sentence) | tokens.has(Flag.ASKS)
    # Code has many lines that start with "return".
    first = torch.where(tokens.has(Flag.LOWERCASE_FIRST), breaks == Break.PARAGRAPH, breaks >= Break.SENTENCE)
    opening = first & tokens.has(Flag.OPENS_REQUEST)
    return torch.maximum(QUESTION * question, OPENING_WORD * opening)


def quoted(tokens: Tokens, breaks: Tensor) -> Tensor:
    """The tokens of a quotation that closes within its paragraph."""
    opens = tokens.has(Flag.QUOTE_FIRST) & (breaks >= Break.WORD)
    is_apostrophe = shift_left(tokens.has(Flag.LOWERCASE_FIRST) & (breaks < Break.WORD))
    closes = tokens.has(Flag.QUOTE_LAST) & ~opens & ~is_apostrophe
    paragraphs = breaks == Break.PARAGRAPH
    stretches = paragraphs | opens | closes
    ends_in_close = shift_left(closes & ~paragraphs)
    is_quotation = opens[stretches] & (sum_by_span(ends_in_close.long(), stretches) > 0)
    return is_quotation[get_span_indices(stretches)]


def find_request(tokens: Tokens, breaks: Tensor, wording: Tensor, unquoted: Tensor, turn: slice) -> Request:
    """`unquoted` is the `wording` outside quotations."""
    if tokens.widths[turn].sum() <= SHORT_TURN:
        return Request([turn], [])

    ends = [_take_request_lines(lines) for lines in _lines_at_ends(tokens, breaks, wording, turn)]
    if not (ends := [end for end in ends if end[0].stop - end[0].start <= MAX_REQUEST_LINE_TOKENS]):
        return Request([], [])
    # What a story's people ask is not the request, unless nothing else at either end could be.
    for heard in (unquoted, wording):
        evidence = [max(float(heard[line.span].max()) + SHORT * line.is_short for line in end) for end in ends]
        if max(evidence) >= QUESTION:
            break
    asked, beside = [], []
    for end, weight in zip(ends, evidence, strict=True):
        span = slice(min(line.start for line in end), max(line.stop for line in end))
        if weight >= min(max(evidence), QUESTION):
            asked.append(span)
        elif len(end) == 1 and end[0].is_short:
            beside.append(span)
    return Request(asked, beside)


def _lines_at_ends(tokens: Tokens, breaks: Tensor, wording: Tensor, turn: slice) -> tuple[list[_Line], list[_Line]]:
    """The first and the last lines, each from the outside in. A long line's sentences count as lines."""
    widths, breaks, wording = tokens.widths[turn], breaks[turn].clone(), wording[turn]
    breaks[0] = Break.PARAGRAPH
    starts = breaks >= Break.LINE
    line_width = sum_by_span(widths, starts)[get_span_indices(starts)]
    sentence_starts = split_long_spans(tokens.select(turn), breaks >= Break.SENTENCE, breaks, SPLIT_LINE_TOKENS)
    starts |= (line_width > REACH) & sentence_starts

    first = starts.nonzero()[:, 0] + turn.start
    columns = (
        first,
        first + get_span_indices(starts).bincount(),
        sum_by_span(widths, starts),
        line_width[starts] <= SHORT_LINE,
        get_span_indices(breaks == Break.PARAGRAPH)[starts],
        wording.new_zeros(len(first)).scatter_reduce(0, get_span_indices(starts), wording, "amax"),
    )
    head = zip(*(column[:MAX_LINES].tolist() for column in columns), strict=True)
    tail = zip(*(column[-MAX_LINES:].flip(0).tolist() for column in columns), strict=True)
    return [_Line(*line) for line in head], [_Line(*line) for line in tail]


def _take_request_lines(lines: list[_Line]) -> list[_Line]:
    """The outermost line, and those behind it that belong with it, such as a question behind its options."""
    reachable, width = 1, lines[0].width
    for line in lines[1:]:
        width += line.width
        is_same_text = not lines[0].is_short and line.paragraph == lines[0].paragraph
        if width > REACH or not (line.is_short or is_same_text):
            break
        reachable += 1

    worded = [index for index in range(reachable) if lines[index].wording]
    if not worded:
        return lines[:1]
    last = max([index for index in worded if lines[index].wording == QUESTION] or worded)
    while last + 1 in worded:
        last += 1
    paragraph_end = max(index for index, line in enumerate(lines) if line.paragraph == lines[last].paragraph)
    return lines[: (paragraph_end if paragraph_end < reachable else last) + 1]
