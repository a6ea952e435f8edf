"""Splits a completion, while it is generated, into reasoning, content and tool calls, and applies stop strings.

transformers' `ResponseParser` cannot do the splitting: it ends a call at a `</tool_call>` inside an argument, raises on
a malformed call, and treats a `<think>` that an answer merely mentions as the start of reasoning.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from longreach.data.messages import CALL_END, CALL_START, THINK_END, THINK_START, XML_CALL_START, Tool
from longreach.serve.tool_calls import ToolCall, parse_tool_call_block

TextCallback = Callable[[str], None]

CONTENT_TAGS = (CALL_START, XML_CALL_START, THINK_START)
CALL_TERMINATORS = (CALL_END, ";")  # Llama 3 separates calls with semicolons
CALL_OPENING = re.compile(rf"\s*(?:{CALL_START}\s*)?")


@dataclass(frozen=True)
class ChatFormat:
    """What a chat completion may contain, and how its prompt ends."""

    tools: list[Tool] = field(default_factory=list)
    parallel_tool_calls: bool = True
    prefix: str = ""  # the start of the completion that is already in the prompt, such as "<think>"
    continues_message: bool = False


def find_delimiter(text: str, delimiters: Sequence[str], is_final: bool) -> tuple[int, str | None]:
    """Return the index of the first delimiter in `text`, and that delimiter.

    Without a match, return None and the index from which `text` could still become a delimiter.
    """
    if matches := [(index, delimiter) for delimiter in delimiters if (index := text.find(delimiter)) >= 0]:
        return min(matches)
    first_index = len(text) if is_final else max(0, len(text) - max(map(len, delimiters), default=0))
    partial_matches = (index for index in range(first_index, len(text)) if _is_partial(text[index:], delimiters))
    return next(partial_matches, len(text)), None


def _is_partial(text: str, delimiters: Sequence[str]) -> bool:
    return any(delimiter.startswith(text) and delimiter != text for delimiter in delimiters)


class OutputParser:
    """Passes text to `on_content` up to the first stop string."""

    def __init__(self, stop_strings: Sequence[str], on_content: TextCallback) -> None:
        self.stop_strings, self.on_content = stop_strings, on_content
        self.tool_calls: list[ToolCall] = []
        self.is_stopped = False
        self._pending_content = ""

    def feed(self, text: str) -> None:
        self._emit_content(text)

    def finish(self, is_truncated: bool) -> None:
        """Flush buffered text. `is_truncated` means that generation reached its token limit."""
        self._emit_content("", is_final=True)

    def _emit_content(self, text: str, is_final: bool = False) -> None:
        if self.is_stopped:
            return
        text = self._pending_content + text
        index, stop_string = find_delimiter(text, self.stop_strings, is_final)
        self._pending_content, self.is_stopped = text[index:], stop_string is not None
        if index:
            self.on_content(text[:index])


class ChatOutputParser(OutputParser):
    """Removes reasoning and tool calls first, so stop strings apply only to content.

    Each `_parse_*` method is a state. It consumes what it can of the buffer and returns False if it needs more text.
    """

    def __init__(
        self, chat_format: ChatFormat, stop_strings: Sequence[str], on_content: TextCallback, on_reasoning: TextCallback
    ) -> None:
        super().__init__(stop_strings, on_content)
        self.tools, self.on_reasoning = chat_format.tools, on_reasoning
        self.stops_after_call = not chat_format.parallel_tool_calls or CALL_END in stop_strings
        self._buffer = chat_format.prefix
        self._state: Callable[[], bool] = self._parse_content if chat_format.continues_message else self._parse_start
        self._has_content = chat_format.continues_message
        self._has_reasoning = self._has_block = self._is_final = self._is_truncated = False

    def feed(self, text: str) -> None:
        self._buffer += text
        while self._buffer and not self.is_stopped and self._state():
            pass

    def finish(self, is_truncated: bool) -> None:
        self._is_final, self._is_truncated = True, is_truncated
        self.feed("")
        super().finish(is_truncated)

    def _parse_start(self) -> bool:
        """At the start and after each block, where reasoning or an untagged JSON call may begin."""
        text = self._buffer.lstrip()
        terminators = CALL_TERMINATORS if self.tool_calls else ()
        if not self._is_final and _is_partial(text, [THINK_START, *terminators]):
            return False
        if terminator := next(filter(text.startswith, terminators), None):
            self._buffer = text.removeprefix(terminator)
        elif text.startswith(THINK_START):
            self._buffer, self._state = text.removeprefix(THINK_START), self._parse_reasoning
        elif self._has_block and not text:
            self._buffer = ""
        else:
            if self._has_block and not self._has_content:
                self._buffer = text
            # Llama 3, Mistral and Granite mark their JSON calls only with special tokens, if at all.
            self._state = self._parse_call if self.tools and text.startswith(("{", "[")) else self._parse_content
        return True

    def _parse_reasoning(self) -> bool:
        if not self._has_reasoning:
            self._buffer = self._buffer.lstrip()
        text, tag = self._consume_until([THINK_END])
        if text:
            self._has_reasoning = True
            self.on_reasoning(text)
        if tag:
            self._buffer = self._buffer.lstrip().removeprefix(THINK_END)
            self._state, self._has_block = self._parse_start, True
        return tag is not None

    def _parse_content(self) -> bool:
        if not self.tools:
            self._emit_buffer(len(self._buffer))
            return False
        text, tag = self._consume_until(CONTENT_TAGS)
        self._has_content |= bool(text)
        self._emit_content(text)
        if tag:
            self._state = self._parse_inline_reasoning if tag == THINK_START else self._parse_call
        elif self._is_final:
            self._emit_buffer(len(self._buffer))
        return tag is not None

    def _parse_inline_reasoning(self) -> bool:
        """Tags within content may be a quotation, so they stay content, but a call between them is not extracted."""
        if (index := self._buffer.find(THINK_END)) >= 0:
            self._emit_buffer(index + len(THINK_END))
        elif self._is_final:
            self._emit_buffer(len(self._buffer) if self._is_truncated else self._buffer.index(THINK_START) + 1)
        else:
            return False
        return True

    def _parse_call(self) -> bool:
        body = CALL_OPENING.sub("", self._buffer, count=1)
        block = parse_tool_call_block(body, self.tools)
        if block is None and not self._is_final:
            return False
        length, calls = block or (0, [])
        remainder = body[length:]
        if calls and self._buffer.lstrip().startswith(("{", "[")):
            # Untagged JSON that is followed by prose is an example, not a call.
            next_text = remainder.lstrip()
            if not self._is_final and _is_partial(next_text, CALL_TERMINATORS):
                return False
            if next_text and not next_text.startswith(("{", "<", *CALL_TERMINATORS)):
                calls = []
        if not calls:
            # A truncated block is not searched further, because its arguments may quote another call.
            is_cut_off = block is None and self._is_truncated
            self._emit_buffer(len(self._buffer) if is_cut_off else max(len(self._buffer) - len(remainder), 1))
            return True
        self._emit_content("", is_final=True)
        self.tool_calls += calls[:1] if self.stops_after_call else calls
        self.is_stopped = self.stops_after_call
        self._buffer, self._state, self._has_block = remainder, self._parse_start, True
        return True

    def _consume_until(self, tags: Sequence[str]) -> tuple[str, str | None]:
        """Remove and return the text before the first tag. Trailing whitespace stays, since it may precede a tag."""
        index, tag = find_delimiter(self._buffer, tags, self._is_final)
        text = self._buffer[:index].rstrip()
        self._buffer = self._buffer[len(text) :]
        return text, tag

    def _emit_buffer(self, length: int) -> None:
        """Emit the first `length` characters of the buffer as content."""
        self._emit_content(self._buffer[:length])
        self._buffer, self._state, self._has_content = self._buffer[length:], self._parse_content, True
