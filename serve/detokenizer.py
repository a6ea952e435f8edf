"""Decodes a completion token by token, as a continuation of its prompt.

The `DecodeStream` of tokenizers is not used, because it raises if an invalid byte token follows a valid one.
"""

import re
from collections.abc import Collection
from os.path import commonprefix

from transformers import PreTrainedTokenizerBase

REPLACEMENT_CHARACTER = "\ufffd"
MAX_CONTEXT_TOKENS = 64
LEAD_BYTE_TOKEN = re.compile("<0x[C-F][0-9A-F]>")  # SentencePiece's token for the first byte of a UTF-8 sequence


class Detokenizer:
    """Skips special tokens other than `kept_tokens`, and buffers the bytes of an incomplete character."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, prompt_ids: list[int], kept_tokens: Collection[str] = ()
    ) -> None:
        self._tokenizer = tokenizer.backend_tokenizer
        self._kept_tokens = {self._tokenizer.token_to_id(token): token for token in kept_tokens}
        self._pending_ids: list[int] = []
        self._set_context(prompt_ids)

    def decode(self, token_id: int) -> str:
        """Return the text that `token_id` completes, which may be empty."""
        self._pending_ids.append(token_id)
        text = self._tokenizer.decode(self._context_ids + self._pending_ids)
        if text.endswith(REPLACEMENT_CHARACTER):
            delta = ""
        elif text.startswith(self._context.rstrip(REPLACEMENT_CHARACTER)):
            delta = text.removeprefix(commonprefix([text, self._context]))  # noqa: RUF071  these are not paths
        else:  # SentencePiece replaces an entire run of byte tokens if one of them is invalid
            delta = self._tokenizer.decode(self._pending_ids)
        if delta:
            self._set_context(self._context_ids + self._pending_ids)
            self._pending_ids = []
        kept_token = self._kept_tokens.get(token_id, "")
        return delta if kept_token in delta else delta + kept_token

    def _set_context(self, token_ids: list[int]) -> None:
        """Store the shortest suffix that starts at a character boundary.

        New tokens are decoded after it, because SentencePiece drops the leading space of a text.
        """
        for length in range(1, MAX_CONTEXT_TOKENS + 1):
            self._context_ids = token_ids[-length:]
            self._context = self._tokenizer.decode(self._context_ids)
            first_token = self._tokenizer.id_to_token(self._context_ids[0]) or ""
            if not self._context.startswith(REPLACEMENT_CHARACTER) or LEAD_BYTE_TOKEN.fullmatch(first_token):
                break
