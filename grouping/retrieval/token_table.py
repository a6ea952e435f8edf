"""What the model knows of its tokens' text, and the boundaries that follow from that.

The model sees only ids, so conversion saves a table of flags, widths and spellings for the vocabulary.
"""

import codecs
from dataclasses import dataclass
from enum import IntEnum, IntFlag
from itertools import pairwise

import torch
from torch import Tensor, nn

from ...common.tensor_ops import get_span_indices, shift_left, shift_right, sum_by_span

# A unit is kept or folded whole. Longer sentences are cut, so that one never takes a whole budget.
MAX_UNIT_TOKENS = 64
MAX_PHRASE_TOKENS = 6
PHRASE_ROWS = 2048
SPELLING_BYTES = 32  # few tokens are longer, and those are runs of one character


class Flag(IntFlag):
    """Saved folders hold these bits: add new ones at the end."""

    SPECIAL = 1 << 0
    BLANK = 1 << 1
    SPACE_FIRST = 1 << 2
    SPACE_LAST = 1 << 3
    NEWLINE = 1 << 4
    TWO_NEWLINES = 1 << 5
    STOP = 1 << 6  # ends a sentence if a space follows
    WIDE_STOP = 1 << 7  # ends a sentence even if no space follows
    COMMA = 1 << 8
    QUESTION_MARK = 1 << 9
    ABBREVIATION = 1 << 10
    LOWERCASE_FIRST = 1 << 11
    LETTER_LAST = 1 << 12
    PART_OF_CHARACTER = 1 << 13
    FUNCTION_WORD = 1 << 14  # says nothing of a subject; punctuation too
    OPENS_REQUEST = 1 << 15  # "Who", "Tell"
    ASKS = 1 << 16  # a question word, in a language that may put it anywhere
    # Folders may have bit 17 set. Nothing reads it.
    QUOTE_FIRST = 1 << 18
    QUOTE_LAST = 1 << 19  # but for punctuation
    NO_FOCUS = 1 << 20  # asks to count, copy or edit: "many", "rewrite"


WORD_FLAGS = Flag.FUNCTION_WORD | Flag.OPENS_REQUEST | Flag.NO_FOCUS


class Break(IntEnum):
    """How strong the boundary before a token is."""

    IN_CHARACTER = 0
    IN_WORD = 1
    WORD = 2
    CLAUSE = 3
    WRAPPED_LINE = 4
    SENTENCE = 5
    LINE = 6
    PARAGRAPH = 7


@dataclass(frozen=True)
class Tokens:
    """One unpadded sequence. A width is a length in bytes, which compares across tokenizers."""

    ids: Tensor
    flags: Tensor
    widths: Tensor
    spellings: Tensor  # by id, padded with zeros

    def __len__(self) -> int:
        return len(self.ids)

    def has(self, flags: Flag) -> Tensor:
        """Where any of `flags` is set."""
        return self.flags & int(flags) != 0

    def select(self, index: slice | Tensor) -> "Tokens":
        return Tokens(self.ids[index], self.flags[index], self.widths[index], self.spellings)

    def get_token_bytes(self, token_ids: list[int]) -> list[bytes]:
        """Return the first `SPELLING_BYTES` bytes of each of `token_ids`, which need not occur in this sequence."""
        return [bytes(row).rstrip(b"\0") for row in self.spellings[token_ids].tolist()]

    def texts(self, starts: Tensor) -> list[str]:
        """The text of each span. A character that is cut in two goes to the span that ends it."""
        spelled = self.spellings[self.ids.clamp(max=len(self.spellings) - 1)]
        stops = sum_by_span((spelled != 0).sum(1), starts).cumsum(0).tolist()
        whole = spelled[spelled != 0].cpu().numpy().tobytes()
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        return [decoder.decode(whole[start:stop]) for start, stop in pairwise([0, *stops])]

    def breaks(self) -> Tensor:
        """The `Break` before each token."""
        newline, blank = self.has(Flag.NEWLINE), self.has(Flag.BLANK)
        lowercase, comma = self.has(Flag.LOWERCASE_FIRST), shift_right(self.has(Flag.COMMA))
        word = self.has(Flag.SPACE_FIRST) | shift_right(self.has(Flag.SPACE_LAST))
        stop = self.has(Flag.STOP) & ~shift_right(self.has(Flag.ABBREVIATION))
        wide_stop = self.has(Flag.WIDE_STOP)
        sentence = (shift_right(stop) & word & ~lowercase) | (shift_right(wide_stop) & ~wide_stop)
        line = shift_right(newline) & ~(newline & blank)
        paragraph = line & shift_right(self.has(Flag.TWO_NEWLINES) | (blank & shift_right(newline)))
        line_runs_on = self.has(Flag.COMMA) | (blank & shift_right(self.has(Flag.LETTER_LAST | Flag.COMMA)))

        breaks = torch.full_like(self.ids, Break.IN_WORD)
        for where, strength in (
            (self.has(Flag.PART_OF_CHARACTER), Break.IN_CHARACTER),
            (word, Break.WORD),
            (comma & word, Break.CLAUSE),
            (sentence, Break.SENTENCE),
            (newline & blank, Break.IN_WORD),  # a line's end belongs to that line
            (line, Break.LINE),
            (line & lowercase & shift_right(line_runs_on), Break.WRAPPED_LINE),
            (paragraph, Break.PARAGRAPH),
        ):
            breaks.masked_fill_(where, strength)
        breaks[0] = Break.PARAGRAPH
        return breaks


def cut_long_spans(starts: Tensor, breaks: Tensor, limit: int = MAX_UNIT_TOKENS) -> Tensor:
    """Cuts each span of over `limit` tokens into about equal pieces, at the strongest breaks near the ideal places."""
    span = get_span_indices(starts)
    place = torch.arange(len(starts), device=starts.device)
    length = span.bincount()[span]
    pieces = (length + limit - 1) // limit
    progress = (place - place[starts][span]) * pieces / length
    cut = progress.round()
    distance = (progress - cut).abs()
    merit = breaks - distance
    candidate = (cut > 0) & (cut < pieces) & (distance < 0.4)
    window = get_span_indices(candidate & ~(shift_right(candidate) & (shift_right(cut) == cut)))[candidate]
    merit, place = merit[candidate], place[candidate]
    best = merit == torch.zeros_like(merit).scatter_reduce(0, window, merit, "amax", include_self=False)[window]
    first_best = shift_right(window[best] + 1) != window[best] + 1
    return starts.index_fill(0, place[best][first_best], True)


def extend_run_keys(keys: Tensor, ids: Tensor | int) -> Tensor:
    """Hashes runs of ids, a token at a time: an empty run's key is 0. Overflow is part of the hash."""
    return keys * 0x2545F4914F6CDD1D + ids + 1


class TokenTable(nn.Module):
    """Flags, widths and spellings by id, and flags for the words and marks that take several tokens."""

    flags: Tensor
    widths: Tensor
    spellings: Tensor
    phrase_keys: Tensor  # sorted
    phrase_flags: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("flags", torch.zeros(size, dtype=torch.int32))
        self.register_buffer("widths", torch.zeros(size, dtype=torch.uint8))
        self.register_buffer("spellings", torch.zeros(size, SPELLING_BYTES, dtype=torch.uint8))
        self.register_buffer("phrase_keys", torch.zeros(PHRASE_ROWS, dtype=torch.int64))
        self.register_buffer("phrase_flags", torch.zeros(PHRASE_ROWS, dtype=torch.int32))

    def forward(self, ids: Tensor) -> Tokens:
        ids = ids.long()
        rows = ids.clamp(max=len(self.flags) - 1)
        # Tokens added since conversion are unknown, so they are never grouped.
        flags = self.flags[rows].masked_fill(rows != ids, Flag.SPECIAL)
        word_goes_on = shift_left(flags & int(Flag.LOWERCASE_FIRST | Flag.SPACE_FIRST) == Flag.LOWERCASE_FIRST)
        word_goes_on &= flags & Flag.LETTER_LAST != 0
        flags = torch.where(word_goes_on, flags & ~int(WORD_FLAGS), flags)

        keys = torch.zeros_like(ids)
        for length in range(1, MAX_PHRASE_TOKENS + 1):
            keys = extend_run_keys(shift_right(keys), ids)
            row = torch.searchsorted(self.phrase_keys, keys).clamp(max=PHRASE_ROWS - 1)
            found = self.phrase_flags[row] * ((self.phrase_keys[row] == keys) & ~word_goes_on)
            for steps in range(length):
                flags |= shift_left(found, steps)
        return Tokens(ids, flags, self.widths[rows].long().clamp(min=1), self.spellings)
