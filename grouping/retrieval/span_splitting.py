"""Splits long sentences and lines into shorter spans, but never inside a word, a number or an identifier."""

from itertools import accumulate

import numpy as np
import regex
import torch
from torch import Tensor

from ...common.tensor_ops import get_span_indices
from .token_table import MAX_UNIT_TOKENS, Break, Tokens, cut_long_spans

_DELIMITER = r"""[\s,;|&"<>()\[\]{}，；、،：（）「」『』《》“”]"""
_UNSPACED_LETTER = r"(?!\p{Numeric_Type=Numeric})(?=\p{L})[\p{Han}\p{Hiragana}\p{Line_Break=Complex_Context}]"
_OUTSIDE_NUMBER = r"(?!(?<=\d[, \xa0\u202f\u2009])\d)"  # a comma or a space between digits may be part of a number
# In these patterns, every position from the start to the end of a match is a boundary.
_WORD_BOUNDARY = regex.compile(rf"{_DELIMITER}+{_OUTSIDE_NUMBER}")
_FIELD_BOUNDARY = regex.compile(rf"""[,;|&}}，；、،]{_OUTSIDE_NUMBER}(?![,\s])\K["{{\[]*""")
# For text that has no word boundary: a list of numbers, a path, a run of symbols, or Chinese without punctuation.
_FALLBACK_BOUNDARY = regex.compile(
    rf"(?<={_DELIMITER})|(?= )|(?<=\D/)|(?<=\W)(?=\W)|(?<={_UNSPACED_LETTER}\p{{M}}*)(?={_UNSPACED_LETTER})"
)


def split_long_spans(tokens: Tokens, start_mask: Tensor, breaks: Tensor, limit: int = MAX_UNIT_TOKENS) -> Tensor:
    """Return `start_mask` with additional starts that split each span of over `limit` tokens into similar lengths.

    A word of over twice `limit` tokens becomes a span of its own.
    """
    is_long = _get_span_lengths(start_mask) > limit
    if not is_long.any():
        return start_mask
    long_start_mask = _split_spans(tokens.select(is_long), start_mask[is_long], breaks[is_long], limit)
    return start_mask.masked_scatter(is_long, long_start_mask)


def _split_spans(tokens: Tokens, start_mask: Tensor, breaks: Tensor, limit: int) -> Tensor:
    token_texts = tokens.texts(torch.ones_like(start_mask))
    text, offsets = "".join(token_texts), np.array([0, *accumulate(map(len, token_texts[:-1]))])
    first_bytes = tokens.spellings[tokens.ids.clamp(max=len(tokens.spellings) - 1), 0]
    starts_character = first_bytes & 0xC0 != 0x80  # not a UTF-8 continuation byte

    def match_boundaries(pattern: regex.Pattern) -> Tensor:
        starts, ends = np.array([match.span() for match in pattern.finditer(text)]).reshape(-1, 2).T
        is_match = starts.searchsorted(offsets, "right") > ends.searchsorted(offsets)
        return torch.from_numpy(is_match).to(start_mask.device) & starts_character

    is_boundary = start_mask | match_boundaries(_WORD_BOUNDARY)
    if (is_long_word := _get_span_lengths(is_boundary) > 2 * limit).any():
        is_boundary |= is_long_word & match_boundaries(_FALLBACK_BOUNDARY)
        start_mask = start_mask | (is_boundary & (_get_span_lengths(is_boundary) > 2 * limit))
    strengths = breaks.clamp(min=Break.WORD).where(~match_boundaries(_FIELD_BOUNDARY), breaks.clamp(min=Break.CLAUSE))
    cut_mask = cut_long_spans(start_mask, strengths * is_boundary, limit)

    # A cut that found no boundary nearby moves to the end of its word, so a long value stays with its key.
    word_indices = get_span_indices(is_boundary)
    return is_boundary & (cut_mask | torch.isin(word_indices, word_indices[cut_mask & ~is_boundary] + 1))


def _get_span_lengths(start_mask: Tensor) -> Tensor:
    """Return the length of the span that contains each token."""
    span_indices = get_span_indices(start_mask)
    return span_indices.bincount()[span_indices]
