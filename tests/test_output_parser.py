"""Detokenization and parsing of completions, independent of how the text is split into tokens."""

import json

import pytest
from samples import train_tokenizer
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from longreach.serve.detokenizer import Detokenizer
from longreach.serve.output_parser import ChatFormat, ChatOutputParser

PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}, "units": {"type": "array"}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"properties": PROPERTIES}}}]
OSLO = {"city": "Oslo"}
TAGS = 'a </tool_call> "}]\\ <tool_call> </think> </function> </parameter> b'


def format_json(arguments, **fields):
    return json.dumps({"name": "weather", "arguments": arguments} | fields)


def format_call(arguments, **fields):
    return f"<tool_call>\n{format_json(arguments, **fields)}\n</tool_call>"


def format_xml_call(**arguments):
    parameters = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in arguments.items())
    return f"<tool_call>\n<function=weather>\n{parameters}</function>\n</tool_call>"


CALL = format_call(OSLO)


def parse(text, stop_strings=(), is_truncated=False, tools=TOOLS, **options):
    """Return the reasoning, the content and each call's arguments, which must not depend on the chunk size."""
    results = []
    for chunk_size in (1, 2, 3, 7, len(text)):
        content, reasoning = [], []
        parser = ChatOutputParser(ChatFormat(tools, **options), stop_strings, content.append, reasoning.append)
        for index in range(0, len(text), chunk_size):
            parser.feed(text[index : index + chunk_size])
        parser.finish(is_truncated)
        arguments = [json.loads(call.arguments) for call in parser.tool_calls]
        results.append(("".join(reasoning), "".join(content), arguments))
    assert all(result == results[0] for result in results)
    return results[0]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"<think>\nMaybe {CALL} No.\n</think>\n\nSunny.", (f"Maybe {CALL} No.", "Sunny.", [])),
        (f"\n<think>{format_call({})}</think>\n\n{CALL}", (format_call({}), "", [OSLO])),
        (f"<think>Hm.</think>\n{format_json(OSLO)}", ("Hm.", "", [OSLO])),
        (f"<think>Maybe {CALL}", (f"Maybe {CALL}", "", [])),
        (f"{CALL}\n<think>{CALL}</think>", (CALL, "", [OSLO])),
        ("<think>\n\n</think>\n\nSunny.\n", ("", "Sunny.\n", [])),
        (f"Well. <think>{CALL}</think> No.", ("", f"Well. <think>{CALL}</think> No.", [])),
        (f"The <think> tag.\n{CALL}", ("", "The <think> tag.", [OSLO])),
    ],
)
def test_calls_inside_reasoning_are_not_extracted(text, expected):
    assert parse(text) == expected


def test_reasoning_is_extracted_without_tools():
    assert parse(f"<think>Hm.</think>\n\n{CALL}", tools=[]) == ("Hm.", CALL, [])


def test_prefix_sets_the_initial_state():
    assert parse(f"{CALL}</think>No.", prefix="<think>") == (CALL, "No.", [])
    assert parse(" <think>a</think>", continues_message=True) == ("", " <think>a</think>", [])


@pytest.mark.parametrize(
    ("text", "expected_arguments"),
    [
        (f"{CALL}\n{CALL}\n", [OSLO, OSLO]),
        (CALL.removesuffix("</tool_call>"), [OSLO]),
        (format_call(json.dumps(OSLO)), [OSLO]),
        (format_call(""), [{}]),
        (format_call(None), [{}]),
        (format_call(OSLO, index=0), [OSLO]),
        (format_call({"city": TAGS}) + CALL, [{"city": TAGS}, OSLO]),
        (format_call({"city": "a\nb"}).replace("\\n", "\n"), [{"city": "a\nb"}]),
        ('{"name": "weather", "parameters": {}}', [{}]),
        (f" [{format_json(OSLO)}, {format_json({})}]", [OSLO, {}]),
        (f"{format_json(OSLO)}; {format_json({})}", [OSLO, {}]),
        (format_xml_call() + format_xml_call(city="Oslo"), [{}, OSLO]),
        (format_xml_call(city="007", days=3, units='["C"]'), [{"city": "007", "days": 3, "units": ["C"]}]),
        (format_xml_call(city="  indented\n"), [{"city": "  indented\n"}]),
        (format_xml_call(city=TAGS, days=1), [{"city": TAGS, "days": 1}]),
        (format_xml_call(city="Oslo").removeprefix("<tool_call>"), [OSLO]),
    ],
)
def test_call_formats_are_parsed(text, expected_arguments):
    assert parse(text) == ("", "", expected_arguments)


@pytest.mark.parametrize(
    "text",
    [
        '{"name": "Ada"}',
        '{"name": "weather", "temperature": 3}',
        f"{format_json(OSLO)} is an example.",
        "[1] is a citation, and [] is a list. ",
        "[]",
        "  a <tool_call>{broken",
        "Write <tool_call> or <function=name> first. <tool",
        format_call(OSLO, name="undeclared"),
        format_call("Oslo"),
        format_call([1]),
        format_call({"days": float("nan")}),
        format_xml_call(city="Oslo").replace("weather", "undeclared"),
        " \n",
    ],
)
def test_text_that_is_not_a_valid_call_is_unchanged(text):
    assert parse(text) == ("", text, [])


def test_content_around_calls_is_preserved():
    assert parse(f"Before.\n{CALL}\nAfter.") == ("", "Before.\nAfter.", [OSLO])
    assert parse(f"<tool_call>{{broken</tool_call>\n{CALL}") == ("", "<tool_call>{broken</tool_call>", [OSLO])


@pytest.mark.parametrize("text", [f"<tool_call><function=weather><parameter=city>{CALL}", f"Well. <think>{CALL}"])
def test_call_quoted_in_a_truncated_block_is_not_extracted(text):
    assert parse(text, is_truncated=True) == ("", text, [])


def test_stop_strings_apply_only_to_content():
    assert parse("<think>a STOP b</think>c STOP d", ["STOP"]) == ("a STOP b", "c ", [])
    assert parse(f"{CALL}Rain in Oslo. {CALL}", ["Oslo"]) == ("", "Rain in ", [OSLO])
    assert parse('{"a": 1, "b": 2}', [","]) == ("", '{"a": 1', [])
    assert parse("a ST", ["STOP"]) == ("", "a ST", [])


@pytest.mark.parametrize("options", [{"parallel_tool_calls": False}, {"stop_strings": ["</tool_call>"]}])
@pytest.mark.parametrize("text", [CALL + format_call({}), f"[{format_json(OSLO)}, {format_json({})}]"])
def test_parsing_can_stop_after_the_first_call(text, options):
    assert parse(text, **options) == ("", "", [OSLO])


def test_text_is_emitted_before_the_completion_ends():
    content, reasoning = [], []
    parser = ChatOutputParser(ChatFormat(TOOLS), [], content.append, reasoning.append)
    parser.feed("<think>Hm")
    assert reasoning == ["Hm"]
    parser.feed("</think>[1] says <tool")
    assert "".join(content) == "[1] says"


@pytest.fixture(scope="module")
def byte_fallback_tokenizer():
    """Encodes every character as byte tokens, as SentencePiece does for rare characters."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"a": 256}
    backend = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return PreTrainedTokenizerFast(tokenizer_object=backend, extra_special_tokens=["<think>", "<end>"])


@pytest.mark.parametrize("tokenizer_fixture", ["small_tokenizer", "byte_fallback_tokenizer"])
@pytest.mark.parametrize("prompt", ["a 🦉", "🦉", "日本語" * 30, "a \ufffd"])
def test_completion_excludes_bytes_of_the_prompt(request, tokenizer_fixture, prompt):
    tokenizer = request.getfixturevalue(tokenizer_fixture)
    detokenizer = Detokenizer(tokenizer, tokenizer.encode(prompt, add_special_tokens=False))
    assert "".join(map(detokenizer.decode, tokenizer.encode("€ a", add_special_tokens=False))) == "€ a"


@pytest.mark.parametrize("tokenizer_fixture", ["small_tokenizer", "byte_fallback_tokenizer"])
def test_completion_finishes_a_partial_character_of_the_prompt(request, tokenizer_fixture):
    tokenizer = request.getfixturevalue(tokenizer_fixture)
    *prompt_ids, last_id = tokenizer.encode("a€🦉", add_special_tokens=False)
    assert Detokenizer(tokenizer, prompt_ids).decode(last_id) == "🦉"


def test_sentencepiece_completion_keeps_its_spaces():
    tokenizer = train_tokenizer(sentencepiece=True)
    token_ids = tokenizer.encode("I had called<|im_end|> upon my friend")
    assert "".join(map(Detokenizer(tokenizer, token_ids[:1]).decode, token_ids[1:])) == " had called upon my friend"


def test_invalid_byte_after_a_valid_character_is_replaced(byte_fallback_tokenizer):
    detokenizer = Detokenizer(byte_fallback_tokenizer, byte_fallback_tokenizer.encode("€"))
    assert "".join(map(detokenizer.decode, [0xFF, 256, 256])) == "\ufffdaa"


def test_only_kept_special_tokens_are_decoded(byte_fallback_tokenizer):
    detokenizer = Detokenizer(byte_fallback_tokenizer, [256], kept_tokens=["<think>", "<tool_call>"])
    assert "".join(map(detokenizer.decode, byte_fallback_tokenizer.encode("<think>a<end>"))) == "<think>a"
