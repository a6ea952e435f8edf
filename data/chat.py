"""Builds the prompt for an instruction and a document, or for a conversation, as every command does."""

import re
from bisect import bisect_left, bisect_right
from functools import reduce
from operator import iadd
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np
import torch
from jinja2 import TemplateError
from tokenizers import Encoding
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from longreach.common.errors import InputError
from longreach.data.messages import CALL_START, THINK_END, THINK_START, XML_CALL_START, Message, Tool, spell_out_tools

# Marks where the tokenizer must not look across. Unicode keeps it out of texts, and JSON does not escape it.
SEAM = "\ufdd0"
THINKING = re.compile(rf"\s*{THINK_START}(.*?){THINK_END}", re.DOTALL)
OPENING_TAG = re.compile(rf"\s*(?:{THINK_START}|{CALL_START})")
# A text of more characters than these slices hold is measured by them.
SLICES, SLICE_CHARACTERS = 256, 512
SAMPLING_MARGIN = 0.85


class Conversation(NamedTuple):
    messages: list[Message]
    request: str = ""  # the end of the last message, if it is known
    tools: list[Tool] = []
    think: bool = False
    response_prefix: str = ""  # follows the generation prompt; only a leading tag is encoded as a control token
    continue_final_message: bool = False


class TemplateFeatures(NamedTuple):
    has_thinking_switch: bool  # `enable_thinking` changes the prompt
    opens_reasoning: set[bool]  # the values of `enable_thinking` for which the prompt ends in an open `<think>`
    has_xml_calls: bool


class ChatPrompt(NamedTuple):
    input_ids: Tensor  # [1, N]
    request_mask: Tensor  # [1, N]: the request's tokens


def chat_prompt(
    tokenizer: PreTrainedTokenizerBase, instruction: str, document: str = "", think: bool = False
) -> ChatPrompt:
    """One user turn: the document, then the instruction."""
    if not (instruction := instruction.strip()):
        raise InputError("the instruction is empty")
    messages = [{"role": "user", "content": with_document(document, instruction)}]
    return conversation_prompts(tokenizer, [Conversation(messages, instruction, think=think)])[0]


def plain_prompt(tokenizer: PreTrainedTokenizerBase, text: str) -> ChatPrompt:
    """Without the chat template, and with any markers as text."""
    ids = torch.tensor([_ids(_encode(tokenizer, [_Writer(tokenizer).as_plain(text)], add_special_tokens=True)[0])])
    return ChatPrompt(ids, torch.zeros_like(ids, dtype=torch.bool))


def with_document(document: str, text: str) -> str:
    document = document.lstrip("\n").rstrip()
    return f"{document}\n\n{text}" if document else text


def least_tokens(tokenizer: PreTrainedTokenizerBase, text: str) -> int:
    """A low estimate, so that a text which is far too long can be refused without tokenising it. 0 for a short one."""
    if len(text) <= SLICES * SLICE_CHARACTERS:
        return 0
    starts = np.linspace(0, len(text) - SLICE_CHARACTERS, SLICES, dtype=int)
    sampled = _encode(tokenizer, [text[start : start + SLICE_CHARACTERS] for start in starts])
    return int(SAMPLING_MARGIN * len(text) * sum(len(_ids(pieces)) for pieces in sampled) / (SLICES * SLICE_CHARACTERS))


def conversation_prompts(tokenizer: PreTrainedTokenizerBase, conversations: list[Conversation]) -> list[ChatPrompt]:
    """Text that looks like a chat marker stays text, in every field of a message or a tool."""
    writer = _Writer(tokenizer)
    texts = list(map(writer.write, conversations))
    prompts, encoded = [], _encode(tokenizer, texts, add_special_tokens=tokenizer.chat_template is None)
    for (messages, request, *_), text, pieces in zip(conversations, texts, encoded, strict=True):
        # By way of numpy, which reads a list several times faster.
        ids = np.array([_ids(pieces)], np.int64)
        in_request = np.zeros(ids.shape, bool)
        if request:
            content = writer.as_plain(messages[-1]["content"]).lstrip()  # some templates trim it
            stop = text.rindex(content) + len(content)
            start, first = stop - len(writer.as_plain(request)), 0
            for piece, encoding in zip(text.split(SEAM), pieces, strict=True):
                in_request[0, first:][_tokens_within(encoding, start, stop)] = True
                start, stop, first = start - len(piece + SEAM), stop - len(piece + SEAM), first + len(encoding)
        prompts.append(ChatPrompt(torch.from_numpy(ids), torch.from_numpy(in_request)))
    return prompts


def detect_template_features(tokenizer: PreTrainedTokenizerBase, tools: list[Tool]) -> TemplateFeatures:
    if tokenizer.chat_template is None:
        return TemplateFeatures(False, set(), False)
    writer, messages = _Writer(tokenizer), [{"role": "user", "content": "Hello"}]
    prompts = {think: writer.write(Conversation(messages, tools=tools, think=think)) for think in (False, True)}
    return TemplateFeatures(
        has_thinking_switch=prompts[False] != prompts[True],
        opens_reasoning={think for think, prompt in prompts.items() if prompt.rstrip().endswith(THINK_START)},
        has_xml_calls=XML_CALL_START in tokenizer.get_chat_template(tools=tools or None),
    )


def encode_response_prefix(tokenizer: PreTrainedTokenizerBase, prefix: str) -> list[int]:
    """Return the token IDs of `prefix`, in which only a leading tag is a control token."""
    return _ids(_encode(tokenizer, [_Writer(tokenizer).escape_response_prefix(prefix)])[0])


def reply_ids(
    tokenizer: PreTrainedTokenizerBase, conversations: list[Conversation], replies: list[Message]
) -> list[list[int]]:
    """Each reply as `generate` would write it, up to the token that ends it. An empty reply has no ids."""
    texts = list(map(_Writer(tokenizer).write_reply, conversations, replies))
    return list(map(_ids, _encode(tokenizer, texts)))


class _Writer:
    """Writes conversations as text, with a seam inside each marker that is not the template's own."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer, self.end = tokenizer, tokenizer.eos_token or ""
        markers = [re.escape(token) for token in tokenizer.get_added_vocab() if len(token.strip()) > 1]
        self.markers = re.compile("|".join(markers) or "(?!)")

    def write(self, conversation: Conversation, add_generation_prompt: bool = True) -> str:
        messages, _, tools, think, response_prefix, continue_final_message = conversation
        prefix = self.escape_response_prefix(response_prefix)
        if not self._knows_tools(tools):
            messages, tools = spell_out_tools(messages, tools), []
        messages = list(map(self._plain_message, messages))
        if self.tokenizer.chat_template is None:
            return "\n\n".join(message["content"] for message in messages) + prefix
        options = {"tokenize": False, "add_generation_prompt": add_generation_prompt, "enable_thinking": think}
        if continue_final_message:
            options |= {"add_generation_prompt": False, "continue_final_message": True}
        try:
            return self.tokenizer.apply_chat_template(messages, self.as_plain(tools) or None, **options) + prefix
        except (TemplateError, TypeError, ValueError) as error:  # also a mistyped field, or an uncontinuable message
            raise InputError(f"the model's chat template refuses these messages: {error}") from error

    def write_reply(self, conversation: Conversation, reply: Message) -> str:
        if "tool_calls" in reply and self._knows_tools(conversation.tools):
            prompt = self.write(conversation)
            whole = self.write(conversation._replace(messages=[*conversation.messages, reply]), False)
            return whole[len(commonprefix([prompt, whole])) :].rstrip()  # noqa: RUF071  these are not paths
        text = self._plain_message(spell_out_tools([reply], [])[0])["content"]
        return text + self.end if text else ""

    def escape_response_prefix(self, prefix: str) -> str:
        tag_length = match.end() if (match := OPENING_TAG.match(prefix)) else 0
        return prefix[:tag_length] + self.as_plain(prefix[tag_length:])

    def as_plain(self, value: Any) -> Any:
        """Any JSON value."""
        if isinstance(value, dict):
            return {self.as_plain(key): self.as_plain(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return list(map(self.as_plain, value))
        if isinstance(value, str):
            return self.markers.sub(lambda found: found[0][0] + SEAM + found[0][1:], value)
        return value

    def _plain_message(self, message: Message) -> Message:
        """The tags around the thinking that opens a reply are the model's own tokens."""
        if message["role"] != "assistant" or not (thinking := THINKING.match(message["content"])):
            return self.as_plain(message)
        thought, said = map(self.as_plain, (thinking[1], message["content"][thinking.end() :]))
        return self.as_plain(message) | {"content": f"{THINK_START}{thought}{THINK_END}{said}"}

    def _knows_tools(self, tools: list[Tool]) -> bool:
        if self.tokenizer.chat_template is None:
            return False
        template = self.tokenizer.get_chat_template(tools=tools or None)
        return "tool_calls" in template and (not tools or bool(re.search(r"\btools\b", template)))


def _encode(
    tokenizer: PreTrainedTokenizerBase, texts: list[str], add_special_tokens: bool = False
) -> list[list[Encoding]]:
    """Each text's pieces between its seams."""
    unread = {"return_attention_mask": False, "return_token_type_ids": False, "verbose": False}
    pieces = [text.split(SEAM) for text in texts]
    firsts = tokenizer([first for first, *_ in pieces], add_special_tokens=add_special_tokens, **unread).encodings
    return [
        [first, *(tokenizer(rest, add_special_tokens=False, **unread).encodings if rest else [])]
        for first, (_, *rest) in zip(firsts, pieces, strict=True)
    ]


def _ids(pieces: list[Encoding]) -> list[int]:
    return reduce(iadd, (piece.ids for piece in pieces))


def _tokens_within(encoding: Encoding, start: int, stop: int) -> slice:
    """Those that overlap these characters. Listing every token's offsets is slow."""
    tokens, span = range(len(encoding)), encoding.token_to_chars
    while tokens and span(tokens[-1]) is None:  # the tokenizer's own end tokens, which have no place in the text
        tokens = tokens[:-1]
    first = bisect_right(tokens, start, key=lambda token: (span(token) or (0, 0))[1])
    return slice(first, bisect_left(tokens, stop, first, key=lambda token: (span(token) or (0, 0))[0]))
