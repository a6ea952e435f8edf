"""The selection and the focus as text, for any model, engine or API.

No language model is loaded. The text is cut into words, which stand in for tokens, and a word's vector comes from its
spelling. From there on it is read as a grouped model reads its ids.
"""

import zlib
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import groupby
from typing import Any

import numpy as np
import regex
import torch
from torch import Tensor, nn

from longreach.common.choices import default_encoder
from longreach.common.errors import InputError
from longreach.common.tensor_ops import get_span_indices, sum_by_span
from longreach.convert.grouped.encoder import load_encoder
from longreach.convert.grouped.tokenizer_facts import table_of
from longreach.data.messages import ROLE_NAMES, Message, as_text, role_of
from longreach.grouping.configuration import GroupSettings
from longreach.grouping.focus import PARAGRAPH_BREAK, QUOTE_LABEL, QUOTE_SEPARATOR, build_quotes
from longreach.grouping.grouper import MAX_PROMPT_TOKENS
from longreach.grouping.policies.relevance import select
from longreach.grouping.retrieval.prompt_parser import Prompt, read_prompt
from longreach.grouping.retrieval.token_table import TokenTable

# Scripts without spaces go a letter at a time, and numbers a digit at a time.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
PIECE = regex.compile(rf"(?V1) ?[[\p{{L}}\p{{M}}]--[{UNSPACED}]]{{1,15}}| ?\S|\n| {{1,16}}|\s")
ELLIPSIS = " ... "
MIN_PIECES = 400  # as a grouped model, it leaves a short prompt alone
WIDTH, STEM_LETTERS, STEM_WEIGHT = 256, 5, 2.0
# The first ids: a header for each role, the end of a turn, and the ellipsis.
HEADERS = {role: number for number, role in enumerate(ROLE_NAMES)}
END, ELLIPSIS_ID = len(HEADERS), len(HEADERS) + 1

TEXT_PART_TYPES = ("text", "input_text", "output_text")

_encoder = cache(load_encoder)


def compress(messages: list[Message], ratio: float | None = None, encoder: str | None = None) -> list[Message]:
    """New messages, with at most 1 / `ratio` of the text's bytes. Without a ratio it only adds the focus.

    `encoder` names a sentence encoder, or "none". Images, tool calls and other fields stay as they are.
    """
    settings = GroupSettings("auto" if ratio is None else ratio, "relevance", 0)
    if settings.group_ratio == "fit":
        raise InputError('"fit" needs a model\'s window: give a number')
    messages, holders = _copy_with_holders(messages)
    texts = [(role, holder[key]) for role, holder, key in holders]
    vocabulary, ids, owners = _cut_into_pieces(texts)
    if len(ids) < MIN_PIECES or ratio == 1:
        return messages

    prompt = _read(vocabulary, ids, encoder or default_encoder())
    if isinstance(settings.group_ratio, str):
        ids, owners = _with_focus(prompt, owners)
    else:
        ids, owners = _selected(prompt, owners, settings.group_ratio)
    for owner, pieces in groupby(zip(owners.tolist(), ids.tolist(), strict=True), key=lambda piece: piece[0]):
        if owner >= 0:
            _, holder, key = holders[owner]
            holder[key] = "".join(vocabulary[number] for _, number in pieces)
    return messages


def _copy_with_holders(messages: Any) -> tuple[list[Message], list[tuple[str, dict[str, Any], str]]]:
    """Return a copy of the messages, and for each text in it the role, the containing dict, and the key."""
    if not (isinstance(messages, list) and messages and all(isinstance(message, dict) for message in messages)):
        raise InputError('messages must be a list of {"role": …, "content": …}')
    copies = [dict(message) for message in messages]
    return copies, [field for message in copies for field in _find_text_fields(role_of(message), message, "content")]


def _find_text_fields(role: str, container: dict[str, Any], key: str) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Yield the texts under `container[key]`. Lists of parts are replaced by copies."""
    content = container.get(key)
    if not isinstance(content, list):
        if as_text(content, "content") and isinstance(content, str):
            yield role, container, key
        return
    container[key] = [dict(part) if isinstance(part, dict) else part for part in content]
    for part in (part for part in container[key] if isinstance(part, dict)):
        if part.get("type") in TEXT_PART_TYPES:
            yield from _find_text_fields(role, part, "text")
        elif part.get("type") == "tool_result":
            yield from _find_text_fields("tool", part, "content")


def _cut_into_pieces(texts: list[tuple[str, str]]) -> tuple[list[str], Tensor, Tensor]:
    """The vocabulary; the ids of a chat; and the text that each belongs to, or -1 for a marker."""
    numbers: dict[str, int] = {}
    ids, owners = [], []
    for owner, (role, text) in enumerate(texts):
        pieces = [numbers.setdefault(piece, ELLIPSIS_ID + 1 + len(numbers)) for piece in PIECE.findall(text)]
        ids += [HEADERS[role], *pieces, END]
        owners += [-1, *[owner] * len(pieces), -1]
        if len(ids) > MAX_PROMPT_TOKENS:
            raise InputError(f"the messages are over the limit of {MAX_PROMPT_TOKENS:,} words")
    vocabulary = [
        *[""] * ELLIPSIS_ID,
        ELLIPSIS,
        *numbers,
        QUOTE_SEPARATOR,
        PARAGRAPH_BREAK,
        *PIECE.findall(QUOTE_LABEL),
    ]
    return vocabulary, torch.tensor([*ids, HEADERS["assistant"]]), torch.tensor([*owners, -1])


def _read(vocabulary: list[str], ids: Tensor, encoder_name: str) -> Prompt:
    table = TokenTable(len(vocabulary))
    table.load_state_dict(table_of(vocabulary, [piece.encode() for piece in vocabulary], list(range(END + 1)), []))
    embed = nn.Embedding.from_pretrained(torch.from_numpy(np.stack(list(map(_word_vector, vocabulary)))))
    prompt = read_prompt(table(ids), embed, {role: [[number]] for role, number in HEADERS.items()})
    if 2 * prompt.system.sum() > len(prompt):  # the document stands there
        prompt = prompt.with_open_system_turn()
    return replace(prompt, encoder=_encoder(encoder_name)[0])


def _word_vector(piece: str) -> np.ndarray:
    """Words that start alike are near each other, and any others are at right angles, or nearly."""
    word = piece.strip().lower()
    stem, whole = (np.random.default_rng(zlib.crc32(text.encode())) for text in (word[:STEM_LETTERS], f"{word} "))
    return STEM_WEIGHT * stem.standard_normal(WIDTH, np.float32) + whole.standard_normal(WIDTH, np.float32)


def _with_focus(prompt: Prompt, owners: Tensor) -> tuple[Tensor, Tensor]:
    if (quotes := build_quotes(prompt.with_open_system_turn())) is None:
        return prompt.tokens.ids, owners
    # A quote follows text of its own message.
    quote_owners = owners[quotes.insert_indices - 1]
    return quotes.insert_into(prompt.tokens.ids, quotes.token_ids), quotes.insert_into(owners, quote_owners)


def _selected(prompt: Prompt, owners: Tensor, ratio: float) -> tuple[Tensor, Tensor]:
    """Each folded stretch becomes one ellipsis, so sizes are counted in ellipses."""
    widths = prompt.tokens.widths * (owners >= 0)
    total, protected = int(widths.sum()), int(widths[prompt.protected].sum())
    free_bytes = total / ratio - protected if protected < total / ratio else (total - protected) / ratio
    stretches = int((prompt.forced_starts & ~prompt.protected).sum())
    room = max(int(free_bytes / len(ELLIPSIS)) - stretches, 0)
    sizes = (sum_by_span(widths, prompt.units) / len(ELLIPSIS)).ceil().long()

    is_kept = select(prompt, sizes, room, ratio)[get_span_indices(prompt.units)] | prompt.protected
    stays = is_kept | is_kept.roll(1)
    return prompt.tokens.ids.where(is_kept, ELLIPSIS_ID)[stays], owners[stays]
