"""Parses one tool-call block, in JSON or in Qwen's XML format, from the start of a partially generated text."""

import json
import re
from typing import Any, NamedTuple

from longreach.data.messages import CALL_START, XML_CALL_START, Tool

CALL_KEYS = {"name", "parameters", "type", "id"}  # besides "arguments"
# A string (possibly unterminated), a bracket, or a character that JSON does not allow outside strings.
JSON_TOKEN = re.compile(r'"(?:\\.?|[^"\\])*+"?|[^\s\w,:.+-]', re.DOTALL)
XML_FUNCTION_TAG = r"<function=(?P<name>[^>\n]+)>"
XML_CALL = re.compile(rf"{XML_FUNCTION_TAG}\s*(?:<parameter=.*?</parameter>\s*)??</function>", re.DOTALL)
# Unlike transformers' template for Qwen, this one preserves indentation and closing tags inside a value.
XML_RESPONSE_TEMPLATE = {
    "start_anchor": CALL_START,
    "fields": {
        "call": {
            "open_pattern": XML_FUNCTION_TAG,
            "close_pattern": r"</function>\Z",
            "content": "xml-inline",
            "content_args": {
                "tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>(?=\s*(?:<parameter=|\Z))"
            },
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        }
    },
}


class ToolCall(NamedTuple):
    name: str
    arguments: str  # a JSON object


class ToolCallBlock(NamedTuple):
    length: int  # in characters
    calls: list[ToolCall]  # empty if the block is malformed or calls an undeclared function


def parse_tool_call_block(text: str, tools: list[Tool]) -> ToolCallBlock | None:
    """Parse the JSON value or `<function=...>` element that starts `text`. Return None while it is incomplete.

    The block's own syntax determines its end, so an argument may contain `</tool_call>`.
    """
    if is_json := text.startswith(("{", "[")):
        length = _find_json_end(text)
    elif text.startswith(XML_CALL_START):
        length = match.end() if (match := XML_CALL.match(text)) else None
    else:
        length = None if XML_CALL_START.startswith(text) else 0
    if not length:
        return None if length is None else ToolCallBlock(0, [])
    try:
        value = json.loads(text[:length], strict=False) if is_json else _parse_xml_call(text[:length], tools)
        calls = [_validate_call(call, tools) for call in (value if isinstance(value, list) else [value])]
    except (ValueError, TypeError, RecursionError):  # TypeError: the function's schema is malformed
        calls = []
    return ToolCallBlock(length, calls)


def format_tool_call_prefix(names: list[str], use_xml: bool) -> str:
    """Return the start of a call to one of the functions in `names`."""
    if use_xml:
        return f"{CALL_START}\n{XML_CALL_START}" + (f"{names[0]}>\n" if len(names) == 1 else "")
    name = f'{json.dumps(names[0], ensure_ascii=False)}, "arguments":' if len(names) == 1 else '"'
    return f'{CALL_START}\n{{"name": {name}'


def _find_json_end(text: str) -> int | None:
    """Return the index after the matching bracket, or of the first invalid character. None if there is neither."""
    depth = 0
    for token in JSON_TOKEN.finditer(text):
        if token[0] in ("{", "["):
            depth += 1
        elif token[0] in ("}", "]"):
            depth -= 1
            if depth == 0:
                return token.end()
        elif not token[0].startswith('"'):
            return token.start()
    return None


def _parse_xml_call(text: str, tools: list[Tool]) -> dict[str, Any]:
    """XML values are untyped, so transformers casts them to the types in the function's schema."""
    # Imported here because transformers 5.6 lacks it, and `longreach chat` runs on that release.
    from transformers.utils.chat_parsing import parse_response

    return parse_response(text, XML_RESPONSE_TEMPLATE, prefix="", tools=tools)["call"]["function"]


def _validate_call(call: Any, tools: list[Tool]) -> ToolCall:
    names = [tool["function"]["name"] for tool in tools]
    if not isinstance(call, dict) or call.get("name") not in names:
        raise ValueError("the value is not a call to a declared function")
    if "arguments" not in call and call.keys() - CALL_KEYS:
        raise ValueError("the value is data with a name field, not a call")
    arguments = call.get("arguments", call.get("parameters"))
    if isinstance(arguments, str):
        arguments = json.loads(arguments or "{}", strict=False)
    if not isinstance(arguments, dict | None):
        raise ValueError("arguments is not a JSON object")
    return ToolCall(call["name"], json.dumps(arguments or {}, allow_nan=False))
