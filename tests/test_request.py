"""The request is found, and what bears on it is kept, with real tokenizers."""

import json
import random

import pytest
import torch
from samples import EXCERPT, FACT, QUESTION, chat, story, train_tokenizer, verbatim, write_stock_folder
from transformers import AutoTokenizer

from longreach.convert.grouped import load_grouped

STORY = story(60, fact_at=30)


@pytest.fixture(scope="module", params=["qwen3", pytest.param("smollm2", marks=pytest.mark.real_weights)])
def pair(request, tmp_path_factory):
    if request.param == "smollm2":
        return request.getfixturevalue("smollm2")
    return request.getfixturevalue("small_qwen3")


@pytest.fixture(scope="module")
def small_qwen3(qwen3_files, tmp_path_factory):
    tokenizer = AutoTokenizer.from_pretrained(qwen3_files)
    sizes = {"hidden_size": 128, "max_position_embeddings": 40960}
    return load_grouped(str(write_stock_folder(tmp_path_factory.mktemp("qwen3"), "qwen3", tokenizer, **sizes)))


@pytest.mark.parametrize("ratio", [8, 12])
@pytest.mark.parametrize(
    "layout",
    [
        "{story}\n\n{request}",
        "{story}\n{request}",
        "{story} {request}",
        "{request}\n\n{story}",
        "{request}\n{story}",
        "Read this and answer the question.\n\n{story}\n\nQuestion: {request}\nAnswer:",
        "{story}\n\n{request}\nA) in a well\nB) by a tree\nC) at sea\n\nAnswer with one letter.",
        "{story}\n\n{request}\n\nThanks!",
    ],
)
@pytest.mark.parametrize("asked", [QUESTION, "Tell me where the lighthouse keeper buried his zither."])
def test_the_request_is_found_wherever_it_stands(pair, layout, asked, ratio):
    ids = chat(pair[1], layout.format(story=STORY, request=asked))
    text = verbatim(*pair, ids, group_ratio=ratio)
    assert asked in text
    assert FACT in text
    assert len(text) < len(STORY) / 3


@pytest.mark.parametrize(
    "spoken",
    [
        '"Is that his name? I never knew," said she.',
        "‘But who shall dwell there? Aren’t we their lords?’\n\nKEPLER",
        "“What did you say? Tell me at once.”\n\n'Nothing. Why? It's late.'",
    ],
)
@pytest.mark.parametrize("layout", ["{spoken}\n\n{story}\n\n{request}", "{request}\n\n{story}\n\n{spoken}"])
def test_a_question_in_the_texts_own_dialogue_is_not_the_request(pair, spoken, layout):
    text = verbatim(*pair, chat(pair[1], layout.format(spoken=spoken, story=STORY, request=QUESTION)), group_ratio=8)
    assert FACT in text
    assert len(text) < len(STORY) / 3


@pytest.mark.parametrize("asked", [f'"{QUESTION} Be brief."', f'Answer this:\n\n"{QUESTION} Be brief."'])
@pytest.mark.parametrize("layout", ["{story}\n\n{request}", "{request}\n\n{story}"])
def test_a_request_may_be_in_quotation_marks(pair, asked, layout):
    text = verbatim(*pair, chat(pair[1], layout.format(story=STORY, request=asked)), group_ratio=12)
    assert asked in text
    assert FACT in text


@pytest.mark.parametrize("asked", ["What's the moral?", "And 'tis moral?", 'What does "it" mean?'])
def test_a_second_question_at_the_other_end_is_kept(pair, asked):
    text = verbatim(*pair, chat(pair[1], f"{asked}\n\n{STORY}\n\n{QUESTION}"), group_ratio=12)
    assert asked in text
    assert QUESTION in text


@pytest.mark.parametrize("thinks", [True, False])
def test_a_later_turn_and_the_template_around_it(pair, thinks):
    turns = f"{STORY}\n\nWho is Jabez Wilson?", "A pawnbroker.", QUESTION
    ids = chat(pair[1], *turns, system="Answer as a pirate would.", enable_thinking=thinks)
    full, text = pair[1].decode(ids[0]), verbatim(*pair, ids, group_ratio=8)
    assert text.startswith("<|im_start|>system\nAnswer as a pirate would.<|im_end|>\n<|im_start|>user\n")
    assert text.endswith(full[full.index("Who is Jabez Wilson?") :])
    assert FACT in text
    assert len(text) < len(STORY) / 3


def test_tools_are_kept_and_a_tool_result_is_not_the_request(small_qwen3):
    model, tokenizer = small_qwen3
    tools = [{"name": f"tool_{i}", "description": f"Fetches story {i}."} for i in range(30)]
    messages = [
        {"role": "user", "content": QUESTION},
        {"role": "assistant", "content": "", "tool_calls": [{"name": "tool_3", "arguments": {}}]},
        {"role": "tool", "content": STORY},
    ]
    ids = tokenizer.apply_chat_template(messages, tools, add_generation_prompt=True, return_tensors="pt").input_ids
    full, text = tokenizer.decode(ids[0]), verbatim(model, tokenizer, ids, group_ratio=4)
    assert text.startswith(full[: full.index("<tool_response>")])
    assert FACT in text
    assert len(text) < len(full) / 2


@pytest.mark.parametrize(
    ("filler", "fact", "asked"),
    [
        ("第{}天，商队沿着河谷继续前进，傍晚才休息。", "灯塔看守人把古琴埋在核桃树下。", "灯塔看守人把古琴埋在哪里？"),
        ("วันที่{}ขบวนเดินทางต่อไปตามแม่น้ำ ", "คนเฝ้าประภาคารฝังพิณไว้ใต้ต้นมะม่วง ", "คนเฝ้าประภาคารฝังพิณไว้ที่ไหน"),
    ],
    ids=["Chinese", "Thai"],
)
@pytest.mark.parametrize("is_first", [True, False])
def test_scripts_without_spaces(pair, filler, fact, asked, is_first):
    document = "".join(fact if day == 70 else filler.format(day) for day in range(200))
    text = verbatim(*pair, chat(pair[1], "\n\n".join([document, asked][:: -1 if is_first else 1])), group_ratio=8)
    assert asked in text
    assert fact.strip() in text


@pytest.mark.parametrize("kind", ["log", "json", "compact json", "code"])
@pytest.mark.parametrize("ratio", [8, 24])
def test_exact_values(pair, kind, ratio):
    generator = random.Random(7)
    records = [{"order": n, "paid": n % 2 == 0, "ref": f"{n * 7919:x}"} for n in generator.sample(range(9999), 150)]
    document = {
        "log": "\n".join(f"12:{i % 60:02} INFO order {r['order']} has ref {r['ref']}" for i, r in enumerate(records)),
        "json": json.dumps(records, indent=2),
        "compact json": json.dumps(records, separators=(",", ":")),
        "code": "\n\n".join(f"def order_{r['order']}():\n    ref = '{r['ref']}'\n    return ref" for r in records),
    }[kind]
    ids = chat(pair[1], f"{document}\n\nWhat is the ref of order {records[80]['order']}?")
    text = verbatim(*pair, ids, group_ratio=ratio)
    assert records[80]["ref"] in text
    assert len(text) < len(document) / 3
    if (kind, ratio) == ("json", 24):  # a neighbour's value without its key would pass for this record's
        assert records[79]["ref"] not in text


def test_with_room_a_faint_match_leaves_the_opening_whole(pair):
    ids = chat(pair[1], f"{STORY}\n\nWhat kind of writing is this?")
    assert STORY[: len(STORY) // 4] in verbatim(*pair, ids, group_ratio=2)


@pytest.mark.parametrize(
    "asked",
    [
        "Summarize this.",
        "Summarise what the lighthouse keeper did with his zither.",
        "What is this about?",
        "List every person who speaks.",
        "Translate the text into French.",
        "Is this any good?",
        "Make it funnier.",
        "Give me the short version.",
        "What happened?",
        "How does it end?",
        "Who are the characters?",
        f"{QUESTION} And what is the moral?",
        "",
    ],
)
@pytest.mark.parametrize("layout", ["{story}\n\n{request}", "{request}\n\n{story}"])
def test_auto_drops_nothing_for_any_request(pair, asked, layout):
    assert pair[0].group(chat(pair[1], layout.format(story=STORY, request=asked))).starts.all()


@pytest.mark.parametrize("asked", ["Tell me who signed it", "who signed it", "What is the deadline?"])
def test_a_terse_request_finds_its_sentence(pair, asked):
    fact = "The lease was signed by Edith Marlowe, and its deadline is 3 May."
    text = verbatim(*pair, chat(pair[1], f"{STORY.replace(FACT, fact)}\n\n{asked}"), group_ratio=8)
    assert fact in text
    assert len(text) < len(STORY) / 4


def test_fit_selects_only_past_the_window(pair, monkeypatch):
    ids = chat(pair[1], f"{STORY}\n\nWhich spot did that seafaring beacon attendant pick for interring the zither?")
    assert pair[0].group(ids, group_ratio="fit").starts.all()
    monkeypatch.setattr(pair[0].config, "max_position_embeddings", 1000)
    assert pair[0].group(ids, group_ratio="fit").starts.sum() <= 875
    assert FACT in verbatim(*pair, ids, group_ratio="fit")


def test_a_caller_can_say_where_the_request_is(model, tokenizer):
    before = tokenizer.encode(f"<|im_start|>user\n{EXCERPT[-3000:]}")
    asked, after = tokenizer.encode(QUESTION), tokenizer.encode(f"\n{STORY}<|im_end|>\n<|im_start|>assistant\n")
    ids = torch.tensor([before + asked + after])
    mask = torch.tensor([[False] * len(before) + [True] * len(asked) + [False] * len(after)])
    text = verbatim(model, tokenizer, ids, group_ratio=12, request_mask=mask)
    assert QUESTION in text
    assert FACT in text


@pytest.mark.parametrize(
    ("template", "markers", "sentencepiece"),
    [
        (
            "<s>{% for m in messages %}<head>{{ m.role }}</head>\n\n{{ m.content | trim }}<eot>{% endfor %}"
            "{% if add_generation_prompt %}<head>assistant</head>\n\n{% endif %}",
            ("<s>", "<head>", "</head>", "<eot>"),
            False,
        ),
        (
            "{% for m in messages %}{% if m.role == 'tool' %}{{ raise_exception('no tools') }}"
            "{% elif m.role == 'system' %}<s>[SYS] {{ m.content }} [/SYS] "
            "{% elif m.role == 'user' %}[INST] {{ m.content }} [/INST]{% else %} {{ m.content }} </s>{% endif %}"
            "{% endfor %}",
            ("<s>", "</s>"),
            True,
        ),
    ],
    ids=["headers", "brackets"],
)
def test_other_chat_templates(tmp_path, template, markers, sentencepiece):
    tokenizer = train_tokenizer(template, markers, sentencepiece)
    model, tokenizer = load_grouped(str(write_stock_folder(tmp_path, "llama", tokenizer)))
    system = EXCERPT[-1500:].replace("\n", " ").strip()
    text = verbatim(model, tokenizer, chat(tokenizer, STORY, "I have read it.", QUESTION, system=system), group_ratio=4)
    for kept in (system, QUESTION, FACT):
        assert kept in text
    assert len(text) < len(STORY) / 2


def test_records_with_like_numbers_are_folded(pair):
    orders = random.Random(3).sample(range(40_000, 41_000), 200)
    lines = [f"2024-03-18 09:15:00 INFO order={order} ref={order * 7919:x} took=12ms" for order in orders]
    text = verbatim(
        *pair, chat(pair[1], "\n".join(lines) + f"\n\nWhat is the ref of order {orders[90]}?"), group_ratio=16
    )
    assert [line for line in lines if line in text] == [lines[0], lines[90]]  # the first might be a title
