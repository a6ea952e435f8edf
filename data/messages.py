"""Brings chat messages from any source into the one form that chat templates take."""

import json
import re
from contextlib import suppress
from typing import Any

from longreach.common.errors import InputError

Message = dict[str, Any]
Tool = dict[str, Any]

# Each role, and the names that data sets and APIs give it.
ROLE_NAMES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model"),
    "tool": ("tool", "function", "observation", "ipython"),
}
ROLES = {name: role for role, names in ROLE_NAMES.items() for name in names}
NOT_TEXT = re.compile("[\0\ud800-\udfff]")

THINK_START, THINK_END = "<think>", "</think>"
XML_CALL_START = "<function="  # the format of Qwen3-Coder and Qwen3.5

# For a template that knows no tools. Hermes's form is the one that most models have seen.
CALL_START, CALL_END = "<tool_call>", "</tool_call>"
TOOLS_INTRODUCTION = (
    f'To use one of these tools, write {CALL_START}{{"name": ..., "arguments": {{...}}}}{CALL_END} and nothing else.'
)


def as_text(value: Any, part: str) -> str:
    """Blank text and None give the empty string."""
    if isinstance(value, bool) or not isinstance(value, str | int | float | None):
        raise InputError(f"{part} must be text, not {type(value).__name__}")
    text = "" if value is None else str(value)
    if NOT_TEXT.search(text):
        raise InputError(f"{part} holds a character that is not text")
    return text if text.strip() else ""


def trim(text: str) -> str:
    """Without blank lines around it. The first line keeps its indentation."""
    return re.sub(r"\A\s*\n", "", text).rstrip()


def clean_messages(messages: Any) -> list[Message]:
    """Takes OpenAI's form, and ShareGPT's."""
    if not (isinstance(messages, list) and messages and all(isinstance(message, dict) for message in messages)):
        raise InputError('messages must be a list of {"role": …, "content": …}')
    return list(map(_clean_message, messages))


def role_of(message: Message) -> str:
    name = as_text(message.get("role") or message.get("from"), "a role")
    if (role := ROLES.get(name.strip().lower())) is None:
        raise InputError(f"a message has the role {name!r}, not one of {', '.join(ROLE_NAMES)}")
    return role


def _clean_message(message: Message) -> Message:
    role = role_of(message)
    if not {"content", "value", "tool_calls", "function_call"} & set(message):
        raise InputError(f"a message has no content, only {', '.join(message)}")
    content = message.get("content", message.get("value"))
    if isinstance(content, list):
        if not all(isinstance(part, dict) and part.get("type") == "text" for part in content):
            raise InputError("a message has a part that is not text, such as an image")
        content = "\n".join(as_text(part.get("text"), "content") for part in content)

    cleaned: Message = {"role": role, "content": as_text(content, "content")}
    for key in ("name", "tool_call_id", "reasoning_content"):
        if message.get(key):
            cleaned[key] = as_text(message[key], key)
    legacy_call = message.get("function_call")  # OpenAI's deprecated form of a single call
    if calls := message.get("tool_calls") or (legacy_call and [legacy_call]):
        cleaned["tool_calls"] = list(map(_clean_call, _functions(calls, "tool_calls")))
    return cleaned


def _clean_call(call: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's arguments are JSON in a string, which templates would quote."""
    arguments = call["function"].get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    return call | {"function": call["function"] | {"arguments": arguments}}


def clean_tools(tools: Any) -> list[Tool]:
    if isinstance(tools, str):  # as many data sets keep them
        with suppress(ValueError, RecursionError):
            tools = json.loads(tools)
    return _functions(tools, "tools") if tools else []


def _functions(entries: Any, part: str) -> list[dict[str, Any]]:
    """Each as {"type": "function", "function": {"name": …}}."""
    if isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries):
        wrapped = [{"type": "function"} | (entry if "function" in entry else {"function": entry}) for entry in entries]
        if all(isinstance(entry["function"], dict) and _is_name(entry["function"].get("name")) for entry in wrapped):
            as_text(json.dumps(wrapped, ensure_ascii=False, default=str), part)
            return wrapped
    raise InputError(f'{part} must be a list of {{"function": {{"name": …}}}}')


def _is_name(value: Any) -> bool:
    return isinstance(value, str) and bool(value)


def spell_out_tools(messages: list[Message], tools: list[Tool]) -> list[Message]:
    """With the tools, their calls and their results as ordinary text."""
    spelled: list[Message] = []
    for message in messages:
        calls = [
            json.dumps({key: call["function"][key] for key in ("name", "arguments")}, ensure_ascii=False)
            for call in message.get("tool_calls", [])
        ]
        lines = [message["content"], *(f"{CALL_START}{call}{CALL_END}" for call in calls)]
        spelled.append({"role": message["role"], "content": "\n".join(filter(None, lines))})
    if tools:
        system = spelled.pop(0)["content"] + "\n\n" if spelled[0]["role"] == "system" else ""
        listed = [json.dumps(tool, ensure_ascii=False) for tool in tools]
        spelled.insert(0, {"role": "system", "content": system + "\n".join([TOOLS_INTRODUCTION, *listed])})
    return spelled
