"""Matches a request against the text, and ranks the text's units by that.

Units are scored as BM25 would score them, but from ids alone: single tokens match by the cosine of their input
embeddings, which forgives case and inflection, and runs of ids match exactly, which serves numbers, names in code, and
scripts that are cut into bytes. With a sentence encoder, prose is matched by its meaning as well.

S units (sentences or lines), Q request tokens, U distinct tokens.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...common.tensor_ops import get_span_indices, shift_left, shift_right, sum_by_span
from .prompt_parser import QUESTION, SHORT_LINE, Prompt
from .structure import TABLE_ROW
from .token_table import Break, Flag, Tokens, extend_run_keys

# The table of units by request tokens is made in blocks of so many cells, since a text may have millions of lines.
MAX_BLOCK_CELLS = 2**23

# The values below were chosen on SQuAD's training set, and on generated logs, JSON and code.
MAX_QUERY_TOKENS = 256
SHARPNESS = 3.0  # the power of a cosine; unrelated tokens then add nothing
COUNT_SHARPNESS = 2.0  # so that many faint likenesses do not make a rare word look common
LONGEST_RUN = 5
FUNCTION_WORD_WEIGHT = 0.2
UNWORDED_WEIGHT = 0.25  # of a long request's sentences that ask nothing
LENGTH_PENALTY = 0.2

# What the best unit must earn for the request to hint at a place in the text, to do so clearly, and to point at one.
MIN_HINT, MIN_CLEAR_HINT, MIN_EVIDENCE = 2.0, 4.5, 6.0
# The same as shares of what a unit could earn. A terse request cannot earn much, so its hint is clear by its share.
CLEAR_COVERAGE, MIN_COVERAGE = 0.8, 0.35

# Priority, where the best unit has 1
NEIGHBOURS = 8
NEIGHBOUR_WEIGHT = 0.8
NEIGHBOUR_TOKENS = 60.0  # the distance over which a neighbour's pull falls by e
SENTENCE_GAP, RECORD_GAP = 60, 120  # tokens
RECORD_TOKENS = 16  # lines this long are whole records, not fields of one
MAX_PARTS = 3
PART_SHARE = 0.35  # of the best score, which a further part must reach
PART_DISCOUNT = 0.9

# With a sentence encoder. Chosen on the training splits of FairytaleQA, COVID-QA and SQuAD.
WORDS_WEIGHT, MEANING_WEIGHT = 5.0, 1.1  # of the best score by words, and of a standard deviation of the cosines
PREVIOUS_WEIGHT, FOLLOWING_WEIGHT, PASSAGE_WEIGHT = 0.35, 0.15, 0.6  # a sentence often leans on those around it
PASSAGE_UNITS = 7
TEMPERATURE = 1.5
MAX_DIGIT_SHARE = 0.25  # more is a log or a table, whose lines all mean alike
MIN_SUBJECT_TOKENS = 2
MAX_ENCODED_UNITS = 8192


class Matches(NamedTuple):
    priority: Tensor  # [S]: each unit's claim to be read, where the best has 1
    hints: bool  # the request names something that is in the text
    hints_clearly: bool
    points: bool  # one unit has a good share of its rare words
    is_by_meaning: bool = False  # then the priority ranks every unit, and falls faster


class _Block(NamedTuple):
    """For some of the request's tokens."""

    gained: Tensor  # [S, Q]: what each unit earns
    possible: Tensor  # [Q]: what a unit could earn
    is_subject: Tensor  # [Q]


class _Gains:
    """What each unit earns for each token of the request. Iterating gives it as blocks."""

    def __init__(self, prompt: Prompt) -> None:
        self.prompt, self.unit = prompt, get_span_indices(prompt.units)
        self.lengths, self.free_units = self.unit.bincount(), ~prompt.protected[prompt.units]
        self.places, self.weights = _query(prompt)
        self.directions = nn.functional.normalize(prompt.distinct_embeddings - prompt.mean_embedding, dim=1)
        relative_length = self.lengths / self.lengths[self.free_units].float().mean()
        self.penalty = 1 + LENGTH_PENALTY * (relative_length - 1).clamp(min=0)

        # For each length of run: the key of the run that each token ends, and where the text has one of the request's.
        ids, self.runs = prompt.tokens.ids, []
        keys = extend_run_keys(torch.zeros_like(ids), ids)
        for _ in range(1, LONGEST_RUN):
            keys = extend_run_keys(shift_right(keys), ids)
            self.runs.append((keys, (~prompt.protected & torch.isin(keys, keys[self.places])).nonzero()[:, 0]))

        self.columns = self._cut_into_blocks(max(MAX_BLOCK_CELLS // len(self.lengths), 1))
        self._only_block = self._block(self.columns[0]) if len(self.columns) == 1 else None

    def __iter__(self) -> Iterator[_Block]:
        return map(self._block, self.columns) if self._only_block is None else iter([self._only_block])

    def _cut_into_blocks(self, most: int) -> list[slice]:
        """The digits of a number stay together, if they fit in a block."""
        numbers, blocks, start = _numbers(self.prompt.tokens)[1][self.places].tolist(), [], 0
        while start + most < len(numbers):
            between = (stop for stop in range(start + most, start, -1) if numbers[stop] != numbers[stop - 1])
            blocks.append(slice(start, start := next(between, start + most)))
        return [*blocks, slice(start, None)]

    def _rarity(self, found: Tensor) -> Tensor:
        count = found.sum(0)
        return ((self.free_units.sum() - count + 0.5) / (count + 0.5)).log1p()

    def _block(self, columns: slice) -> _Block:
        tokens, rows, places = self.prompt.tokens, self.prompt.embedding_rows, self.places[columns]
        similarity = (self.directions @ self.directions[rows[places]].T).clamp(0, 1) ** SHARPNESS  # [U, Q]
        found = nn.functional.embedding_bag(rows, similarity, self.prompt.units.nonzero()[:, 0], mode="max")
        found *= self.free_units[:, None]
        possible = self._rarity(found**COUNT_SHARPNESS)
        gained = found * possible

        # A token earns the rarity of the longest run that it ends: a digit is common, but its number is not.
        for keys, hits in self.runs:
            wanted, column = keys[places].unique(return_inverse=True)
            hits = hits[torch.isin(keys[hits], wanted)]
            found = gained.new_zeros(len(self.lengths), len(wanted))
            found[self.unit[hits], torch.searchsorted(wanted, keys[hits])] = 1
            gained = torch.maximum(gained, (found * self._rarity(found))[:, column])
        possible, weights = torch.maximum(possible, gained.amax(0)), self.weights[columns]
        gained = _discount_near_numbers(gained, tokens, places) * weights / self.penalty[:, None]
        return _Block(gained, possible * weights, ~tokens.has(Flag.FUNCTION_WORD)[places])


@torch.no_grad()
def match_request(prompt: Prompt) -> Matches:
    gains = _Gains(prompt)
    scores, subject_scores = (torch.zeros_like(gains.penalty) for _ in range(2))
    fullest, fullest_hint = 0.0, 0.0
    for gained, possible, is_subject in gains:
        scores += gained.sum(1)
        subject_scores += (gained * is_subject).sum(1)
        fullest += float(possible.sum())
        fullest_hint += float(possible[is_subject].sum())
    hint, gaps = float(subject_scores.max()), _find_gaps(prompt, gains.lengths)
    matches = Matches(
        priority=_prioritise(gains, scores, gaps),
        hints=hint >= MIN_HINT,
        hints_clearly=hint >= max(MIN_HINT, min(MIN_CLEAR_HINT, CLEAR_COVERAGE * fullest_hint)),
        points=bool(scores.max() >= max(MIN_EVIDENCE, MIN_COVERAGE * fullest)),
    )
    if not _is_about_meaning(prompt, matches):
        return matches
    priority = spread_to_neighbours(_claims_by_meaning(prompt, scores, matches.priority), gains.lengths, gaps)
    priority = priority / priority.max()
    if matches.points:  # the best match of each part of the request, which the meaning of another must not outweigh
        priority = torch.maximum(priority, matches.priority * (matches.priority > NEIGHBOUR_WEIGHT))
    return Matches(priority, hints=True, hints_clearly=True, points=matches.points, is_by_meaning=True)


def _is_about_meaning(prompt: Prompt, matches: Matches) -> bool:
    """Whether there is an encoder, the text is prose, and the request seeks a part of it, in whatever words."""
    if prompt.encoder is None or _numbers(prompt.tokens)[0][~prompt.protected].float().mean() > MAX_DIGIT_SHARE:
        return False
    subject_tokens = (prompt.request & ~prompt.tokens.has(Flag.FUNCTION_WORD)).sum()
    is_question = (prompt.wording[prompt.request] == QUESTION).any() and subject_tokens >= MIN_SUBJECT_TOKENS
    return bool(is_question) or matches.hints_clearly


def _claims_by_meaning(prompt: Prompt, scores: Tensor, priority: Tensor) -> Tensor:
    """[S], where the best has 1. Of a very long text, only what matches best by its words is encoded."""
    assert prompt.encoder is not None
    free_units, texts = ~prompt.protected[prompt.units], prompt.unit_texts
    encoded = free_units.nonzero()[:, 0]
    encoded = encoded[priority[encoded].argsort(descending=True, stable=True)[:MAX_ENCODED_UNITS]].sort().values
    request = "".join(texts[unit] for unit in prompt.request[prompt.units].nonzero()[:, 0].tolist())
    cosines = prompt.encoder(request, [texts[unit] for unit in encoded.tolist()], prompt.known_vectors).to(scores)

    own = WORDS_WEIGHT * scores / scores.max().clamp(min=MIN_EVIDENCE)
    own[encoded] += MEANING_WEIGHT * (cosines - cosines.mean()) / cosines.std(correction=0).clamp(min=1e-6)
    passage = nn.functional.avg_pool1d(own[None], PASSAGE_UNITS, 1, PASSAGE_UNITS // 2)[0]
    logits = own + PREVIOUS_WEIGHT * shift_right(own) + FOLLOWING_WEIGHT * shift_left(own) + PASSAGE_WEIGHT * passage
    logits = logits.masked_fill(~free_units, -torch.inf)
    return ((logits - logits.max()) / TEMPERATURE).exp()


def _numbers(tokens: Tokens) -> tuple[Tensor, Tensor]:
    """Which tokens are digits, and an index that the digits of one number share."""
    is_digit = ~tokens.has(Flag.LETTER_LAST | Flag.FUNCTION_WORD | Flag.PART_OF_CHARACTER)
    return is_digit, get_span_indices(~(is_digit & shift_right(is_digit)))


def _discount_near_numbers(gained: Tensor, tokens: Tokens, places: Tensor) -> Tensor:
    """A number that shares some digits with the one asked for is another number, and its record misleads."""
    is_digit, number = (values[places] for values in _numbers(tokens))
    totals = gained @ (number[:, None] == number).float()
    likeness = totals / totals.amax(0).clamp(min=1e-6)
    return torch.where(is_digit, gained * likeness**SHARPNESS, gained)


def _query(prompt: Prompt) -> tuple[Tensor, Tensor]:
    """The places of the request's tokens, and their weights."""
    request = prompt.request & ~prompt.tokens.has(Flag.BLANK | Flag.SPECIAL)
    request[-1] |= ~request.any()
    weights = request * torch.where(prompt.tokens.has(Flag.FUNCTION_WORD), FUNCTION_WORD_WEIGHT, 1.0)
    if prompt.tokens.widths[request].sum() > SHORT_LINE:
        sentences = prompt.breaks >= Break.SENTENCE
        weights[sum_by_span(prompt.wording, sentences)[get_span_indices(sentences)] == 0] *= UNWORDED_WEIGHT
    places = weights.argsort(stable=True)[-min(int(request.sum()), MAX_QUERY_TOKENS) :]
    return places, weights[places]


def _find_gaps(prompt: Prompt, lengths: Tensor) -> Tensor:
    """How far each unit stands from the one before, in tokens. The fields of one record stand together."""
    units, breaks = prompt.units, prompt.breaks[prompt.units]
    is_row = units.new_tensor([bool(TABLE_ROW.match(text)) for text in prompt.unit_texts])
    is_whole_record = (torch.minimum(lengths, shift_right(lengths)) >= RECORD_TOKENS) | (is_row & shift_right(is_row))
    is_bracket = sum_by_span((~prompt.tokens.has(Flag.FUNCTION_WORD | Flag.BLANK)).long(), units) == 0
    stands_alone = ((breaks == Break.LINE) & is_whole_record) | (breaks == Break.SENTENCE) | (breaks == Break.PARAGRAPH)
    # The next record's fields without its key would pass for this one's.
    return SENTENCE_GAP * stands_alone + RECORD_GAP * ((breaks == Break.LINE) & is_bracket & shift_right(is_bracket))


def _prioritise(gains: _Gains, scores: Tensor, gaps: Tensor) -> Tensor:
    """Each unit's claim to be kept, where the best has 1."""
    priority, least_score, chosen = torch.zeros_like(scores), 0.0, list[int]()
    # A request may have several parts: what the best units leave unmatched is searched for again.
    while scores.max() > least_score:
        # Squared, so that a full match's neighbour outranks a half match.
        claim = spread_to_neighbours(scores.square(), gains.lengths, gaps)
        priority = torch.maximum(priority, PART_DISCOUNT ** len(chosen) * claim / claim.max())
        least_score = max(least_score, MIN_EVIDENCE, PART_SHARE * float(scores.max()))
        chosen.append(int(scores.argmax()))
        if len(chosen) == MAX_PARTS:
            break
        scores = torch.zeros_like(scores)
        for gained, *_ in gains:
            scores += (gained - gained[chosen].amax(0)).clamp(min=0).sum(1)
    return priority


def spread_to_neighbours(scores: Tensor, lengths: Tensor, gaps: Tensor) -> Tensor:
    """A value often stands a few lines from its key."""
    stops = (lengths + gaps).cumsum(0)
    starts = stops - lengths
    pull = torch.zeros_like(scores)
    for steps in range(1, NEIGHBOURS + 1):
        for neighbour, gap in (
            (shift_right(scores, steps), starts - shift_right(stops, steps)),
            (shift_left(scores, steps), shift_left(starts, steps) - stops),
        ):
            pull = torch.maximum(pull, neighbour * (-gap.abs() / NEIGHBOUR_TOKENS).exp())
    return torch.maximum(scores, NEIGHBOUR_WEIGHT * pull + (1 - NEIGHBOUR_WEIGHT) * scores)
