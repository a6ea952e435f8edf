"""Reads from a tokenizer what a grouped model needs to know, since the model sees only ids."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import reduce

import numpy as np
import regex  # unlike `re`, it takes a combining mark for a part of its word
import torch
from jinja2 import TemplateError
from torch import Tensor
from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

from longreach.common.sentences import CLOSERS, SCRIPT_STOP
from longreach.data import words
from longreach.grouping.retrieval.system_marker import parse_system_marker
from longreach.grouping.retrieval.token_table import (
    MAX_PHRASE_TOKENS,
    PHRASE_ROWS,
    SPELLING_BYTES,
    WORD_FLAGS,
    Flag,
    extend_run_keys,
)

PATTERNS = {
    Flag.BLANK: r"\A\s*\Z",
    Flag.SPACE_FIRST: r"\A\s",
    Flag.SPACE_LAST: r"\s\Z",
    Flag.NEWLINE: r"\n",
    Flag.TWO_NEWLINES: r"\n\s*\n",
    Flag.STOP: rf"[.!?]{CLOSERS}\s*\Z",
    Flag.WIDE_STOP: rf"{SCRIPT_STOP}{CLOSERS}\s*\Z",
    Flag.COMMA: r"[,;，；、،]\s*\Z",
    Flag.QUESTION_MARK: r"[?؟]\s*\Z",
    Flag.ASKS: "|".join([r"？\s*\Z", *words.UNSPACED_QUESTION_WORDS]),
    Flag.LETTER_LAST: r"[^\W\d_]\Z",
    Flag.PART_OF_CHARACTER: r"\A\ufffd",
    Flag.QUOTE_FIRST: r"""\A\s*["'“‘«„]""",
    Flag.QUOTE_LAST: r"""["'”’»]\W*\Z""",
    Flag.FUNCTION_WORD: r"\A[^\w\ufffd]*\Z",
}
# No pattern tells one run of these letters from another, so most tokens share a few shapes.
PLAIN_LETTERS = regex.compile(rf"[^\W\d_{''.join(words.UNSPACED_QUESTION_WORDS)}]+")
LOWERCASE = regex.compile(r"\p{SB=Lower}")  # unlike `str.islower`, it excludes Georgian, which has no sentence case

BYTE_OF_LETTER = {letter: byte for byte, letter in bytes_to_unicode().items()}

# Conversations whose rendering shows each header. A message's content is a placeholder.
CONVERSATIONS = (("user", "assistant", "user"), ("system", "user"), ("user", "assistant", "tool"))
PLACEHOLDER = "Placeholder"


def token_table(tokenizer: PreTrainedTokenizerBase, size: int) -> dict[str, Tensor]:
    """The state of a `TokenTable` for `size` ids."""
    # SentencePiece drops a text's first space, so each token is decoded behind another.
    lead = tokenizer.encode("a", add_special_tokens=False)[-1:]
    decode = tokenizer.backend_tokenizer.decode_batch
    skip = len(decode([lead], skip_special_tokens=False)[0])
    texts = [text[skip:] for text in decode([[*lead, token] for token in range(size)], skip_special_tokens=False)]

    special = [
        token
        for token, added in tokenizer.added_tokens_decoder.items()
        if token < size and (added.special or added.content.startswith("<"))
    ]
    spellings = [
        _bytes_of(tokenizer.convert_ids_to_tokens(token), text) if "\ufffd" in text else text.encode()
        for token, text in enumerate(texts)
    ]
    return table_of(texts, spellings, special, _phrases(tokenizer))


def table_of(
    texts: list[str], spellings: list[bytes], special: list[int], phrases: list[tuple[int, int]]
) -> dict[str, Tensor]:
    """The state of a `TokenTable` for tokens with these texts."""
    flags = _flags(texts)
    flags[special] = Flag.SPECIAL | Flag.FUNCTION_WORD
    widths = np.array([len(text.replace("\ufffd", "?").encode()) for text in texts]).clip(max=255)
    phrase_keys, phrase_flags = torch.tensor(sorted(phrases + [(0, 0)] * (PHRASE_ROWS - len(phrases)))).T
    return {
        "flags": torch.from_numpy(flags),
        "widths": torch.from_numpy(widths),
        "spellings": torch.from_numpy(np.array(spellings, f"S{SPELLING_BYTES}").view(np.uint8).reshape(len(texts), -1)),
        "phrase_keys": phrase_keys,
        "phrase_flags": phrase_flags,
    }


def _bytes_of(token: str, text: str) -> bytes:
    """Of a token that holds part of a character, in SentencePiece's spelling or in byte-level BPE's."""
    if byte := regex.fullmatch("<0x([0-9A-F]{2})>", token):
        return bytes.fromhex(byte[1])
    return bytes(map(BYTE_OF_LETTER.__getitem__, token)) if set(token) <= BYTE_OF_LETTER.keys() else text.encode()


def _phrases(tokenizer: PreTrainedTokenizerBase) -> list[tuple[int, int]]:
    """The key and flags of each listed word or mark that takes several tokens."""
    listed = words.FUNCTION_WORDS | words.EDITING_VERBS | words.COUNTING_WORDS
    listed |= words.UNSPACED_QUESTION_WORDS | words.MARKS
    carried = int(WORD_FLAGS | Flag.STOP | Flag.WIDE_STOP | Flag.COMMA | Flag.QUESTION_MARK | Flag.ASKS)
    texts = sorted({space + form for word in listed for form in (word, word.capitalize()) for space in ("", " ")})
    phrases, unknown = {}, tokenizer.unk_token_id
    for ids, flags in zip(tokenizer(texts, add_special_tokens=False).input_ids, _flags(texts).tolist(), strict=True):
        if 1 < len(ids) <= MAX_PHRASE_TOKENS and unknown not in ids:
            phrases[int(reduce(extend_run_keys, ids, torch.tensor(0)))] = flags & carried
    return list(phrases.items())


def _flags(texts: list[str]) -> np.ndarray:
    """A pass over all texts for each kind of flag, since a vocabulary is too large for a function call per token."""

    def where(test: Callable[[str], bool], forms: Iterable[str]) -> np.ndarray:
        return np.fromiter(map(test, forms), bool, len(texts))

    cased = list(map(str.strip, texts))
    lower = list(map(str.lower, cased))
    is_initial = np.array([len(text) == 1 and text.isupper() for text in cased])
    flags = _pattern_flags(texts)
    for flag, chosen in (
        (Flag.LOWERCASE_FIRST, where(lambda text: bool(LOWERCASE.match(text)), cased)),
        (Flag.ABBREVIATION, is_initial | where(words.ABBREVIATIONS.__contains__, cased)),
        (Flag.FUNCTION_WORD, where(words.FUNCTION_WORDS.__contains__, lower)),
        (Flag.OPENS_REQUEST, where((words.QUESTION_WORDS | words.LOOKUP_VERBS).__contains__, lower)),
        (Flag.OPENS_REQUEST | Flag.NO_FOCUS, where(words.EDITING_VERBS.__contains__, lower)),
        (Flag.NO_FOCUS, where(words.COUNTING_WORDS.__contains__, lower)),
    ):
        flags[chosen] |= flag
    return flags


def _pattern_flags(texts: list[str]) -> np.ndarray:
    shapes = [PLAIN_LETTERS.sub("a", text) for text in texts]
    found = dict.fromkeys(shapes, 0)
    for flag, pattern in PATTERNS.items():
        for shape in filter(regex.compile(pattern).search, list(found)):
            found[shape] |= flag.value
    return np.fromiter(map(found.get, shapes), np.int64)


def turn_markers(tokenizer: PreTrainedTokenizerBase) -> dict[str, list[list[int]]]:
    """For each role, the id sequences that the chat template puts before one of its messages."""
    if tokenizer.chat_template is None:
        return {}

    def render(roles: tuple[str, ...]) -> str:
        messages = [{"role": role, "content": PLACEHOLDER} for role in roles]
        return tokenizer.apply_chat_template(messages, tokenize=False)

    end_of_turn = render(("user", "assistant")).split(PLACEHOLDER)[-1].strip()
    markers: dict[str, list[list[int]]] = {}
    for roles in CONVERSATIONS:
        with suppress(TemplateError):  # many templates refuse a role
            text = render(roles)
            if text.count(PLACEHOLDER) != len(roles):
                continue
            encoding = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
            start = 0
            for role, gap in zip(roles, text.split(PLACEHOLDER), strict=False):
                header = _header(gap, end_of_turn)
                first = start + gap.rfind(header)
                ids = [
                    token
                    for token, (left, right) in zip(encoding.input_ids, encoding.offset_mapping, strict=True)
                    if right > first and left < first + len(header)
                ]
                if header and not any(ids in known for known in markers.values()):
                    markers.setdefault(role, []).append(ids)
                start += len(gap) + len(PLACEHOLDER)
    return {role: _remove_variable_text(tokenizer, role, role_markers) for role, role_markers in markers.items()}


def _remove_variable_text(tokenizer: PreTrainedTokenizerBase, role: str, markers: list[list[int]]) -> list[list[int]]:
    """Remove what a template inserts into the system turn, such as the date, which differs between prompts."""
    if role == "system":
        token_bytes = [[tokenizer.decode([token_id]).encode() for token_id in marker] for marker in markers]
        return [parsed.stable_ids for parsed in map(parse_system_marker, markers, token_bytes)]
    # If a default system turn has no end token, it is a prefix of the first user turn's marker.
    return [
        marker
        for marker in markers
        if not any(len(other) < len(marker) and marker[-len(other) :] == other for other in markers)
    ]


def _header(gap: str, end_of_turn: str) -> str:
    """What is left of the text before a message, without the turn before it or an empty thinking block."""
    header = gap.rpartition(end_of_turn)[2] if end_of_turn else gap
    # Blanks at the edge may merge with the message's own.
    return header.partition("<think>")[0].strip()
