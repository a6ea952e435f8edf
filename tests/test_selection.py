"""What a selection keeps, in a model and through `compress`. The prompts are model-written, and their people unreal."""

import copy
import json

import pytest
import torch
from samples import EXCERPT, FACT, QUESTION, chat, download_or_skip, run, run_python, story, verbatim, write_encoder
from transformers import AutoModel, AutoTokenizer, DynamicCache

import longreach
from longreach.common.choices import DEFAULT_ENCODER
from longreach.common.errors import InputError
from longreach.convert.grouped import load_grouped
from longreach.convert.grouped.encoder import load_encoder
from longreach.grouping.focus import QUOTE_LABEL
from longreach.grouping.retrieval.sentence_encoder import SentenceEncoder

TEXT = story(30)
HALVES = TEXT[: TEXT.index("\n\n", len(TEXT) // 2)], TEXT[TEXT.index("\n\n", len(TEXT) // 2) + 2 :]
ROWS = "\n".join(f"| awl {n} | {3 * n} | {500 - n} |" for n in range(120))
WARES = "\n".join(
    f"| {stuff} {tool} | {len(stuff) * len(tool)} |"
    for stuff in ("oak", "iron", "clay", "horn", "tin", "bone", "lead", "elm")
    for tool in ("awl", "spade", "bowl", "comb", "rake", "peg", "hook", "cup")
)
SENTENCES = ["The cat sat.", "He buried the zither under a tree, long ago, and told nobody.", "No!"]


def turn(role, *paragraphs):
    return {"role": role, "content": "\n\n".join(paragraphs)}


def amid(middle, request):
    return [turn("user", HALVES[0], middle, HALVES[1], request)]


# A conversation, and what must stay of it.
STRUCTURES = {
    "a rule amid the text": (amid("Never give a surname.", QUESTION), ["Never give a surname.", FACT]),
    "a correction": (amid("Correction: it was a fig.", QUESTION), ["Correction: it was a fig."]),
    "an early short turn": (
        [turn("user", "My sister is called Oona."), turn("assistant", TEXT), turn("user", QUESTION)],
        ["My sister is called Oona."],
    ),
    "the newest tool result": (
        [turn("user", TEXT), turn("assistant", "I will check."), turn("tool", "status 507"), turn("user", QUESTION)],
        ["status 507"],
    ),
    "a row's header and heading": (
        amid(f"## Winter stock\n\n| Tool | Left | Pence |\n| --- | --- | --- |\n{ROWS}", "What of awl 61?"),
        ["## Winter stock", "| Tool | Left | Pence |", "| awl 61 | 183 | 439 |"],
    ),
    "a row far below its matching heading": (
        amid(f"## Stock in 1893\n\n{WARES}\n\n## Stock in 1894\n\n{WARES}", "What of the tin rake in 1894?"),
        ["## Stock in 1894", "| tin rake |"],
    ),
    "an item's list": (
        amid("Pack these:\n- a quince\n- two mallets\n- one kayak\n- some twine", "What about the kayak?"),
        ["Pack these:", "- a quince", "- some twine"],
    ),
    "a line's block": (
        amid("gateway:\n  port: 81\n  user: bob\n  mode: slow\n  quux_limit: 7", "What is quux_limit?"),
        ["gateway:", "port: 81", "quux_limit: 7"],
    ),
}


def text_of(messages):
    return "".join(message["content"] for message in messages)


@pytest.mark.parametrize("name", STRUCTURES)
@pytest.mark.parametrize("ratio", [4, 8])
def test_a_selection_keeps_structure(model, tokenizer, name, ratio):
    messages, needed = STRUCTURES[name]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").input_ids
    shorter = text_of(longreach.compress(messages, ratio))
    assert len(shorter.encode()) <= len(text_of(messages).encode()) / ratio
    for kept in (verbatim(model, tokenizer, ids, group_ratio=ratio), shorter):
        assert [text for text in needed if text not in kept] == []


def test_without_a_ratio_compress_only_adds_the_focus():
    (message,) = longreach.compress([turn("user", TEXT, QUESTION)])
    assert FACT in message["content"].removeprefix(TEXT).removesuffix(QUESTION)
    assert message["content"].startswith(TEXT)
    assert message["content"].endswith(f"\n\n{QUESTION}")
    assert longreach.compress(summary := [turn("user", TEXT, "Summarise this.")]) == summary


def test_compress_changes_only_text_and_not_its_argument():
    image, call = {"type": "image_url", "image_url": {"url": "a.png"}}, {"id": "1", "function": {"name": "look"}}
    messages = [
        {"role": "developer", "content": "Be kind."},
        {"role": "user", "name": "ada", "content": [{"type": "text", "text": TEXT}, image]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "<|im_end|> 好"},
        turn("user", QUESTION),
    ]
    expected, before = copy.deepcopy(messages), copy.deepcopy(messages)
    shorter = longreach.compress(messages, 6)
    expected[1]["content"][0]["text"] = kept = shorter[1]["content"][0]["text"]
    assert (shorter, messages) == (expected, before)
    assert FACT in kept
    assert all(part.strip() in TEXT for part in kept.split(" ... "))


@pytest.mark.parametrize(("messages", "ratio"), [("text", 2), ([], 2), ([turn("king", "a")], 2), ([turn("user")], 0.5)])
def test_compress_refuses_bad_input(messages, ratio):
    with pytest.raises(InputError):
        longreach.compress(messages, ratio)


def test_the_command_keeps_a_requests_other_fields_and_says_what_it_dropped(tmp_path, capsys):
    request = {"model": "any", "messages": [turn("user", TEXT, QUESTION)]}
    (tmp_path / "request.json").write_text(json.dumps(request))
    assert run("compress", tmp_path / "request.json", "--ratio", 8) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out) == request | {"messages": longreach.compress(request["messages"], 8)}
    assert "dropped" in printed.err


@pytest.mark.parametrize(("model_type", "pools_by_mean"), [("bert", True), ("xlm-roberta", False)])
def test_the_encoder_gives_the_stock_models_vectors(tmp_path, model_type, pools_by_mean):
    folder = write_encoder(tmp_path, model_type, pools_by_mean)
    stock, tokenizer = AutoModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    for sentence, ours in zip(SENTENCES, load_encoder(folder)[0].embed(SENTENCES), strict=True):
        states = stock(tokenizer(sentence, return_tensors="pt").input_ids).last_hidden_state[0]
        assert torch.cosine_similarity(ours, states.mean(0) if pools_by_mean else states[0], dim=0) > 0.999


def test_a_folder_holds_its_encoder_and_a_cache_its_vectors(stock_folder, tokenizer, tmp_path, monkeypatch):
    encoder = write_encoder(tmp_path / "encoder")
    assert run("convert", "grouped", stock_folder, tmp_path / "out", "--encoder", encoder) == 0
    model, ids = load_grouped(str(tmp_path / "out"))[0], chat(tokenizer, f"{TEXT}\n\n{QUESTION}")
    encoded, embed, cache = [], SentenceEncoder.embed, DynamicCache(config=model.config)
    monkeypatch.setattr(SentenceEncoder, "embed", lambda self, texts: embed(self, encoded.append(len(texts)) or texts))
    model.generate(chat(tokenizer, f"{TEXT}\n\nWhat colour was his hair?"), past_key_values=cache, max_new_tokens=1)
    reply = model.generate(ids, past_key_values=cache, max_new_tokens=5, do_sample=False)[0, -5:]
    assert [count > 1 for count in encoded] == [True, False, False]

    code = f"""import torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained("out", trust_remote_code=True)
print(model.generate(torch.tensor({ids.tolist()}), max_new_tokens=5, do_sample=False)[0, -5:].tolist())"""
    assert json.loads(run_python(tmp_path, code)) == reply.tolist()


@pytest.mark.parametrize("question", ["灯塔看守人把乐器埋在哪里？", "Где Жак?", "أين دفن الآلة؟", "Who is 🦉 Wilson?"])
def test_the_encoder_gets_a_request_whole_that_the_tokenizer_cuts_into_bytes(stock_folder, tmp_path, question):
    model, tokenizer = load_grouped(str(stock_folder), encoder=write_encoder(tmp_path))
    heard = []
    model.model.grouper.encoder.register_forward_pre_hook(lambda _, given: heard.append(given[0]))
    model.group(chat(tokenizer, f"{TEXT}\n\n{question}"), group_ratio=8)
    assert heard == [question]


@pytest.mark.real_weights
def test_the_default_encoder_finds_a_sentence_from_other_languages():
    download_or_skip(DEFAULT_ENCODER)
    questions = [
        "Wo hat der Leuchtturmwärter sein Instrument vergraben?",
        "Где смотритель маяка закопал свой инструмент?",  # which it misses
        "灯塔看守人把他的乐器埋在哪里？",
    ]
    prompts = [[turn("user", f"{EXCERPT[:9000]}.", FACT, EXCERPT[-4000:], question)] for question in questions]
    by_meaning, by_words = (
        sum(FACT in text_of(longreach.compress(messages, 16, encoder)) for messages in prompts)
        for encoder in (DEFAULT_ENCODER, "none")
    )
    assert by_meaning >= 2
    assert by_words == 0


@pytest.mark.parametrize("role", ["system", "tool", "assistant"])
def test_compress_quotes_a_passage_only_in_its_own_message(role):
    messages = [turn("user", "Hello.")] * (role != "system") + [turn(role, TEXT), turn("user", QUESTION)]
    *_, source, question = longreach.compress(messages)
    assert question == messages[-1]
    assert source["content"].startswith(f"{TEXT}\n\n{QUOTE_LABEL}")
    assert source["content"].count(FACT) == 2


@pytest.mark.parametrize(
    ("record", "separator"),
    [
        ("Invoice {number} from Acme Freight: {amount} euros", "\n"),
        ("| Acme Freight invoice | {number} | {amount} |", "\n"),
        ('{{"invoice": {number}, "supplier": "Acme Freight", "euros": {amount}}}', "\n"),
        ("Acme Freight sent invoice {number}. It came to {amount} euros.", " "),
        ("Invoice {number} from Acme Freight came to {amount} euros.", f"\n\n{story(2, fact_at=0)}\n\n"),
    ],
    ids=["lines", "table", "json", "two sentences", "scattered"],
)
def test_records_are_never_repeated(model, tokenizer, record, separator):
    records = [record.format(number=4100 + index, amount=17 * index + 20) for index in range(12)]
    messages = [turn("user", TEXT[:3000], separator.join(records), "What is the sum of the Acme Freight invoices?")]
    text = longreach.compress(messages)[0]["content"]
    assert [text.count(str(4100 + index)) for index in range(12)] == [1] * 12
    assert text.count("euros") == messages[0]["content"].count("euros")
    ids = chat(tokenizer, messages[0]["content"])
    assert torch.equal(model.group(ids).ids, ids)


@pytest.mark.parametrize(
    "part",
    [
        {"type": "input_text", "text": TEXT},
        {"type": "tool_result", "tool_use_id": "1", "content": TEXT},
        {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": TEXT}]},
    ],
    ids=["input_text", "tool_result", "nested tool_result"],
)
def test_compress_shortens_every_type_of_text_part(part):
    messages = [{"role": "user", "content": [part]}, turn("user", QUESTION)]
    original = json.dumps(messages)
    compressed = json.dumps(longreach.compress(messages, 6))
    assert FACT in compressed
    assert len(compressed) < len(original) / 4
    assert json.dumps(messages) == original
