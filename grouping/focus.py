"""The focus: making the passages that match the query stand out, which helps a small model to answer.

Normally their keys get an attention bias, which adds no text. Where only text can be passed on, or the document is
merged, they are quoted under a label.

N tokens, S segments.
"""

import re
from collections import Counter
from itertools import compress

import torch
from torch import Tensor, nn

from ..common.tensor_ops import get_span_indices, shift_right
from .plan import Quotes
from .retrieval.prompt_parser import QUESTION, Prompt
from .retrieval.scoring import match_request
from .retrieval.structure import LIST_ITEM, TABLE_ROW, with_context
from .retrieval.token_table import Flag

# Chosen on the training stories of FairytaleQA.
FOCUS_BIAS = 3.0  # of the best passage. Another gets this times the square root of its relative score.
MAX_FOCUS_TOKENS, MAX_FOCUS_FRACTION = 192, 0.1  # of the prompt
MIN_LEXICAL_PRIORITY, MIN_SEMANTIC_PRIORITY = 0.4, 0.1

QUOTE_LABEL, QUOTE_SEPARATOR, PARAGRAPH_BREAK = "Excerpts repeated from the text above:\n", " ...", "\n\n"
MIN_RECORD_COUNT = 3
_FIELD = re.compile(r"""["']\s*:|\w=\S""")


def find_document_end(prompt: Prompt) -> int:
    """Return the index after which only the query, the chat template and a response prefix follow."""
    document_indices = (~prompt.protected).nonzero()
    return int(document_indices[-1]) + 1 if len(document_indices) else 0


def find_query_start(prompt: Prompt) -> int | None:
    """Return the index of the query that follows the document, or None if none does."""
    document_end = find_document_end(prompt)
    query_indices = prompt.request[document_end:].nonzero()
    return document_end + int(query_indices[0]) if len(query_indices) else None


def compute_focus_bias(prompt: Prompt) -> Tensor | None:
    """Return the bias [N] of each token's key, or None if the prompt has no focus."""
    priority = _select_passages(prompt, MAX_FOCUS_TOKENS)
    if priority is None:
        return None
    # A query that names no number is usually about all the records, and a bias on some would hide the others.
    query_texts = compress(prompt.unit_texts, prompt.request[prompt.units].tolist())
    if not any(map(_has_digit, query_texts)):
        is_record = prompt.units.new_tensor(_match_record_formats(prompt.unit_texts))
        if (is_record & (priority[prompt.units] > 0)).sum() > 1:
            return None
    return FOCUS_BIAS * priority.clamp(max=1).sqrt()


def build_quotes(prompt: Prompt, max_tokens: int = MAX_FOCUS_TOKENS, only_query_turn: bool = False) -> Quotes | None:
    """Quote the best passages in at most `max_tokens` tokens. Each stays in its own turn, so it gains no authority."""
    if (query_start := find_query_start(prompt)) is None:
        return None
    token_ids, is_quotable = prompt.tokens.ids, ~_find_records(prompt.unit_texts, prompt.units)
    label, separator, paragraph_break = (
        _encode(prompt, text) for text in (QUOTE_LABEL, QUOTE_SEPARATOR, PARAGRAPH_BREAK)
    )
    turns = [turn.content for turn in prompt.turns if not only_query_turn or _contains(turn.content, query_start)]
    in_turns = torch.zeros_like(prompt.protected)
    for content in turns:
        in_turns[content] = True
    overhead = len(label) + len(paragraph_break)
    priority = _select_passages(prompt, max_tokens - overhead, is_quotable & in_turns[prompt.units], len(separator))
    if priority is None:
        return None

    source_mask, quoted_ids, insert_indices = priority > 0, [], []
    for content in (content for content in turns if source_mask[content].any()):
        is_source = source_mask[content]
        passage_starts = (is_source & ~shift_right(is_source))[is_source].nonzero()[1:, 0]
        first, *others = token_ids[content][is_source].tensor_split(passage_starts.tolist())
        parts = [label, first, *(part for passage in others for part in (separator, passage))]
        has_query = _contains(content, query_start)
        quoted_ids.append(torch.cat([*parts, paragraph_break] if has_query else [paragraph_break, *parts]))
        insert_indices.append(torch.full_like(quoted_ids[-1], query_start if has_query else content.stop))
    return Quotes(source_mask, torch.cat(quoted_ids), torch.cat(insert_indices))


def _contains(span: slice, index: int) -> bool:
    return span.start <= index < span.stop


def _select_passages(
    prompt: Prompt, max_tokens: int, candidate_mask: Tensor | None = None, separator_length: int = 0
) -> Tensor | None:
    """Return the scores [N] of the best segments among `candidate_mask` [S], up to 1. Other tokens have 0."""
    max_tokens = min(max_tokens, int(MAX_FOCUS_FRACTION * len(prompt)))
    if max_tokens <= 0 or find_query_start(prompt) is None or not _is_lookup_query(prompt):
        return None
    matches, segment_ids = match_request(prompt), get_span_indices(prompt.units)
    # An instruction such as "Say it in your own words" may share a word with the document by chance.
    is_question = (prompt.wording[prompt.request] == QUESTION).any()
    if not (matches.hints if is_question else matches.points):
        return None

    # Earlier questions and answers match well, but are not the document.
    is_document = ~(prompt.protected | prompt.conversation)[prompt.units]
    is_candidate = is_document if candidate_mask is None else is_document & candidate_mask
    priority = with_context(prompt, matches.priority * is_document) * is_candidate
    order = priority.argsort(descending=True, stable=True)
    fits = (segment_ids.bincount()[order] + separator_length).cumsum(0) <= max_tokens
    min_priority = MIN_SEMANTIC_PRIORITY if matches.is_by_meaning else MIN_LEXICAL_PRIORITY
    priority = priority * (fits[order.argsort()] & (priority >= min_priority))
    return priority[segment_ids] if priority.any() else None


def _is_lookup_query(prompt: Prompt) -> bool:
    """Return whether the query is a question or a look-up, and not an instruction to count, copy or edit."""
    has_cue = bool(prompt.wording[prompt.request].any())
    return has_cue and not prompt.protected.all() and not prompt.tokens.has(Flag.NO_FOCUS)[prompt.request].any()


def _has_digit(text: str) -> bool:
    return any(map(str.isdigit, text))


def _match_record_formats(texts: list[str]) -> list[bool]:
    # Without its numbers and names, a record's text recurs.
    shapes = [re.sub(r"\w*\d\w*|\b[A-Z]\w*", "#", text).strip() for text in texts]
    shape_counts = Counter(shapes)
    return [
        bool(TABLE_ROW.match(text) or LIST_ITEM.match(text) or _FIELD.search(text))
        or (_has_digit(text) and shape_counts[shape] >= MIN_RECORD_COUNT)
        for text, shape in zip(texts, shapes, strict=True)
    ]


def _find_records(texts: list[str], template: Tensor) -> Tensor:
    """Return a mask [S] of the rows of tables, lists and logs. A model would count a quoted record twice."""
    is_record, has_digit = _match_record_formats(texts), list(map(_has_digit, texts))
    # A record may take two segments, of which one has a number.
    span = 2 * MIN_RECORD_COUNT - 1
    numeric_counts = nn.functional.avg_pool1d(template.new_tensor([has_digit]).float(), span, 1, span // 2)[0] * span
    is_in_numeric_run = nn.functional.max_pool1d(numeric_counts[None], span + 2, 1, span // 2 + 1)[0].round()
    return template.new_tensor(is_record) | (is_in_numeric_run >= MIN_RECORD_COUNT)


def _encode(prompt: Prompt, text: str) -> Tensor:
    """Tokenize `text` by longest match against the token table, because the model has no tokenizer."""
    token_bytes, remaining, token_ids = prompt.tokens.spellings, text.encode(), []
    while remaining:
        candidates = (token_bytes[:, 0] == remaining[0]).nonzero()[:, 0]
        rows, width = token_bytes[candidates], token_bytes.shape[1]
        is_prefix = ((rows == rows.new_tensor(list(remaining[:width].ljust(width, b"\0")))) | (rows == 0)).all(1)
        lengths = (rows != 0).sum(1) * is_prefix
        if match_length := int(lengths.max()) if len(lengths) else 0:
            token_ids.append(int(candidates[lengths.argmax()]))
        remaining = remaining[max(match_length, 1) :]
    return prompt.tokens.ids.new_tensor(token_ids)
