"""Turn markers under chat templates with variable text, and the boundaries of selected spans."""

import json
import random
import uuid

import pytest
import regex
import torch
from samples import FACT, QUESTION, chat, story, train_tokenizer, write_stock_folder

from longreach import compress
from longreach.common.tensor_ops import shift_right
from longreach.convert.grouped import load_grouped
from longreach.convert.grouped.tokenizer_facts import turn_markers
from longreach.grouping.retrieval.prompt_parser import read_prompt
from longreach.grouping.retrieval.token_table import Break

DATE = "{{ date | default('26 Jul 2024') }}"
SYSTEM_TEXT = "{{ messages[0].content if messages[0].role == 'system' }}"
OTHER_TURNS = (
    "{% for m in messages if m.role != 'system' %}HEADER{{ m.content }}<eot>{% endfor %}"
    "{% if add_generation_prompt %}{% set m = {'role': 'assistant'} %}HEADER{% endif %}"
)
TAG_TURNS = OTHER_TURNS.replace("HEADER", "<head>{{ m.role }}</head>\n\n")
# The parts of each template before and after the system message.
TEMPLATES = {
    "date": ("<s><head>system</head>\n\nKnowledge: 2023\nToday Date: DATE\n\n", "<eot>" + TAG_TURNS),
    "date on the header's line": ("<head>system</head>DATE. ", "<eot>" + TAG_TURNS),
    "reasoning mode and no end token": (
        "<head>system\n## Metadata\n\nToday Date: DATE\nMode: {{ mode | default('/think') }}\n\n## Instructions\n\n",
        "\n\n" + OTHER_TURNS.replace("HEADER", "<head>{{ m.role }}\n"),
    ),
}
CHANGED_VARIABLES = {"date": "3 February 2031", "mode": "/no_think"}


@pytest.fixture(scope="module", params=TEMPLATES)
def dated_model(request, tmp_path_factory):
    preamble, other_turns = TEMPLATES[request.param]
    template = preamble.replace("DATE", DATE) + SYSTEM_TEXT + other_turns
    tokenizer = train_tokenizer(template, ("<s>", "<head>", "</head>", "<eot>"))
    return load_grouped(str(write_stock_folder(tmp_path_factory.mktemp("dated"), "llama", tokenizer)))


def parse_prompt(model, input_ids):
    return read_prompt(model.model.grouper.table(input_ids[0]), model.model.embed_tokens, model.config.turn_markers)


def get_kept_spans(model, tokenizer, input_ids, **settings):
    is_kept = ~model.group(input_ids, **settings).folded[0]
    run_starts = (is_kept[1:] != is_kept[:-1]).nonzero()[:, 0] + 1
    runs = zip(input_ids[0].tensor_split(run_starts), is_kept.tensor_split(run_starts), strict=True)
    return [tokenizer.decode(run_ids) for run_ids, run_is_kept in runs if run_is_kept[0]]


def test_markers_contain_no_variable_text(dated_model):
    tokenizer = dated_model[1]
    texts = [tokenizer.decode(marker) for markers in turn_markers(tokenizer).values() for marker in markers]
    assert any("system" in text for text in texts)
    assert not regex.search(r"\d|Jul|think", "".join(texts))


@pytest.mark.parametrize("has_saved_date", [False, True])
def test_fit_finds_system_turn_after_template_variables_change(dated_model, has_saved_date, monkeypatch):
    model, tokenizer = dated_model
    if has_saved_date:  # as in directories that were converted with all text before the system message as its marker
        rendered = tokenizer.decode(chat(tokenizer, QUESTION, system=FACT)[0])
        saved_marker = tokenizer.encode(rendered.partition(FACT)[0].strip())
        monkeypatch.setattr(model.config, "turn_markers", model.config.turn_markers | {"system": [saved_marker]})
    monkeypatch.setattr(model.config, "max_position_embeddings", 600)
    input_ids = chat(tokenizer, QUESTION, system=story(30, fact_at=20), **CHANGED_VARIABLES)
    assert input_ids.shape[1] > 1200
    assert [turn.role for turn in parse_prompt(model, input_ids).turns] == ["system", "user", "assistant"]
    assert model.group(input_ids, group_ratio="fit").inputs_embeds.shape[1] < 600
    kept_text = "".join(get_kept_spans(model, tokenizer, input_ids, group_ratio="fit"))
    assert FACT in kept_text
    for preamble_line in ("Today Date: 3 February 2031\n", "Mode: /no_think\n"):
        assert (preamble_line in kept_text) == (preamble_line in tokenizer.decode(input_ids[0]))


def generate_unspaced_text(layout):
    """Return a text without spaces or line breaks, and the values that it contains."""
    generator = random.Random(0)
    make_value = {
        "identifiers": lambda: str(uuid.UUID(int=generator.getrandbits(128))),
        "amounts": lambda: f"{generator.uniform(1e6, 1e9):,.2f}",
        "spaced amounts": lambda: f"{generator.randrange(10**11, 10**12):,}".replace(",", " "),
        "hashes": lambda: generator.randbytes(48).hex(),
        "json": lambda: f"{generator.randrange(10**9)}.{generator.randrange(10**6)}e-07",
        "chinese": lambda: f"ZX-{generator.randrange(10**11, 10**12)}",
        "numbers": lambda: str(generator.randrange(10**11, 10**12)),
    }[layout]
    values = [make_value() for _ in range(100)]
    if layout == "json":
        records = [{f"item_{index}": value} for index, value in enumerate(values)]
        return json.dumps(records, separators=(",", ":")), values
    if layout == "chinese":
        return "".join(f"订单编号是{value}已经发货" for value in values), values
    if layout == "numbers":
        return ",".join(values), values
    return ";".join(f"item_{index}={value}" for index, value in enumerate(values)), values


LAYOUTS = ["identifiers", "amounts", "spaced amounts", "hashes", "json", "chinese", "numbers"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_segments_contain_complete_values(model, tokenizer, layout):
    text, values = generate_unspaced_text(layout)
    prompt = parse_prompt(model, chat(tokenizer, f"{text} What is item_30?"))
    # Each protected token is a segment of its own, but all of them are kept.
    cut_indices = (prompt.units & ~(prompt.protected & shift_right(prompt.protected))).nonzero()[1:, 0]
    segments = [tokenizer.decode(segment_ids) for segment_ids in prompt.tokens.ids.tensor_split(cut_indices)]
    assert [value for value in values if not any(value in segment for segment in segments)] == []
    assert "\ufffd" not in "".join(segments)
    assert torch.bincount(prompt.units.cumsum(0)).max() <= 128


@pytest.mark.parametrize("layout", LAYOUTS)
def test_compress_keeps_complete_values(layout):
    text, values = generate_unspaced_text(layout)
    content = compress([{"role": "user", "content": f"{text}\n\nWhat follows {values[30]}?"}], 4)[0]["content"]
    kept_text = content.rpartition("\n\n")[0]
    assert values[30] in kept_text
    assert len(kept_text) < len(text) / 3
    for value in values:
        kept_text = kept_text.replace(value, "")
    assert not regex.search(r"\d", regex.sub(r"item_\d+", "", kept_text))


@pytest.mark.parametrize("layout", ["Please decode this {word}", "{word} Please decode this"])
def test_long_word_is_folded_completely(model, tokenizer, layout):
    input_ids = chat(tokenizer, layout.format(word=random.Random(0).randbytes(1000).hex()))
    kept_text = "".join(get_kept_spans(model, tokenizer, input_ids, group_ratio=4))
    assert "Please decode this" in kept_text
    assert not regex.search(r"\d", kept_text)


def test_georgian_sentences_are_separate_segments(tmp_path):
    tokenizer = train_tokenizer()
    tokenizer.add_tokens([" ეს", " მეორეა", "პირველია"])
    model, tokenizer = load_grouped(str(write_stock_folder(tmp_path, "llama", tokenizer)))
    input_ids = torch.tensor(tokenizer.encode("პირველია. ეს მეორეა."))
    assert (model.model.grouper.table(input_ids).breaks() >= Break.SENTENCE).tolist() == [
        True,
        False,
        True,
        False,
        False,
    ]
