"""Matches the marker of a system turn, although the chat template writes variable text into it.

Llama 3.2's template puts the date between the role and the message, and SmolLM3's also puts the reasoning mode there.
So a marker consists of a header, which must match exactly, and a preamble, whose lines must only begin as they did.
"""

import re
from dataclasses import dataclass
from itertools import accumulate

from .token_table import Flag, Tokens

MAX_PREAMBLE_LINE_TOKENS = 48
# The header ends with the tag after the role's name, as in <|im_start|>system<|im_sep|>, or with its line.
# A marker that does not name the role may begin like a user turn's, so all of it is the header.
_HEADER = re.compile(rb"[^\n]*?system(?:[^\n]*?[>\]]|[^\n]*)|.*", re.IGNORECASE | re.DOTALL)


@dataclass(frozen=True)
class SystemMarker:
    header_ids: list[int]
    line_start_ids: list[int]  # the first token of each line of the preamble
    stable_ids: list[int]  # the header, line breaks and line starts, which parse to the same marker

    def find_preamble_end(self, tokens: Tokens, header_end: int) -> int:
        """Return the index in `tokens` after the last preamble line that follows the header."""
        window = tokens.select(
            slice(header_end, header_end + MAX_PREAMBLE_LINE_TOKENS * (len(self.line_start_ids) + 1))
        )
        ids, is_newline = window.ids.tolist(), window.has(Flag.NEWLINE).tolist()
        preamble_length = 0
        for expected_id, line_start in zip(self.line_start_ids, _find_line_starts(is_newline), strict=False):
            line_is_newline = is_newline[line_start : line_start + MAX_PREAMBLE_LINE_TOKENS]
            if ids[line_start] != expected_id or True not in line_is_newline:
                break
            preamble_length = line_start + line_is_newline.index(True)
        return header_end + preamble_length


def parse_system_marker(marker_ids: list[int], token_bytes: list[bytes]) -> SystemMarker:
    """`token_bytes` contains the text of each token of `marker_ids`."""
    header_byte_count = len(_HEADER.findall(b"".join(token_bytes))[0])
    header_length = max(sum(end <= header_byte_count for end in accumulate(map(len, token_bytes))), 1)
    header_ids, preamble_ids = marker_ids[:header_length], marker_ids[header_length:]
    is_newline = [b"\n" in text for text in token_bytes[header_length:]]
    line_starts = _find_line_starts(is_newline)
    stable_ids = [token_id for index, token_id in enumerate(preamble_ids) if is_newline[index] or index in line_starts]
    return SystemMarker(header_ids, [preamble_ids[index] for index in line_starts], header_ids + stable_ids)


def _find_line_starts(is_newline: list[bool]) -> list[int]:
    return [index for index in range(1, len(is_newline)) if is_newline[index - 1] and not is_newline[index]]
