"""Every way of calling `generate`, against the stock model reading the same embeddings."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import PrefixTuningConfig, PromptTuningConfig, get_peft_model
from samples import EXCERPT, QUESTION, STORY, chat, story, write_stock_folder
from transformers import AutoModelForCausalLM, DynamicCache, GenerationConfig, StaticCache, pipeline

from longreach.common.compat import CACHE_ARGUMENT
from longreach.convert.grouped import load_grouped

NEW = 12
GROUPED = {"group_ratio": 6, "max_new_tokens": NEW}


@pytest.fixture(scope="module")
def ids(tokenizer):
    return chat(tokenizer, f"{STORY}\n\n{QUESTION}")


@torch.no_grad()
def naive_reply(model, stock, ids, **options):
    embeds, reply = model.group(ids, **options).inputs_embeds, []
    for _ in range(NEW):
        reply.append(stock(inputs_embeds=embeds).logits[:, -1:].argmax(-1))
        embeds = torch.cat([embeds, stock.model.embed_tokens(reply[-1])], 1)
    return torch.cat([ids, *reply], 1)


@pytest.fixture(scope="module")
def expected(model, stock, ids):
    return naive_reply(model, stock, ids, group_ratio=6)


def with_cache(model, ids, **options):
    output = model.generate(ids, return_dict_in_generate=True, **options)
    return output.sequences, output[CACHE_ARGUMENT]


def test_grouping_changes_the_reply_of_these_models(stock, ids, expected):
    assert not torch.equal(stock.generate(ids, max_new_tokens=NEW), expected)


def test_ratio_one_and_short_prompts_give_stock_tokens(model, stock, tokenizer, ids):
    assert torch.equal(model.generate(ids, group_ratio=1, max_new_tokens=NEW), stock.generate(ids, max_new_tokens=NEW))
    short = chat(tokenizer, f"{story(3)}\n\n{QUESTION}")
    assert 100 < short.shape[1] < 512
    assert torch.equal(model.generate(short, **GROUPED), stock.generate(short, max_new_tokens=NEW))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_cache": False},
        {"cache_implementation": "static"},
        {"prefill_chunk_size": 16},
        {"prefill_chunk_size": 1},
        {"prefill_chunk_size": 5000},
        {"prefill_chunk_size": 16, "cache_implementation": "static"},
        {"prompt_lookup_num_tokens": 4},
        {"prompt_lookup_num_tokens": 4, "prefill_chunk_size": 16},
        {"do_sample": True, "top_k": 1},
    ],
    ids=str,
)
def test_option_keeps_the_greedy_reply(model, ids, expected, options):
    assert torch.equal(model.generate(ids, **GROUPED, **options), expected)


@pytest.mark.parametrize(("policy", "ratio"), [("relevance", 3), ("words", 3), ("words", "auto")])
def test_each_policy_generates(model, stock, tokenizer, policy, ratio):
    ids, settings = chat(tokenizer, f"{story(30)}\n\n{QUESTION}"), {"group_policy": policy, "group_ratio": ratio}
    sequences, cache = with_cache(model, ids, max_new_tokens=NEW, **settings)
    assert torch.equal(sequences, naive_reply(model, stock, ids, **settings))
    assert cache.get_seq_length() < 0.9 * ids.shape[1]


def test_ways_to_pass_the_prompt_and_settings(model, ids, expected):
    assert torch.equal(model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **GROUPED), expected)
    assert torch.equal(model.generate(inputs=ids, **GROUPED), expected)
    assert torch.equal(model.generate(ids, GenerationConfig(**GROUPED)), expected)
    assert torch.equal(model.generate(ids, group_ratio=6, max_length=ids.shape[1] + NEW), expected)


def test_embeddings_go_to_the_stock_model(model, stock, ids):
    embeds = stock.model.embed_tokens(ids)
    assert torch.equal(*(m.generate(inputs_embeds=embeds, max_new_tokens=NEW) for m in (model, stock)))


@pytest.mark.parametrize("kind", ["stock", "grouped", "itself"])
def test_assistant_model(model, stock, ids, expected, kind):
    assistant = {"stock": stock, "grouped": copy.deepcopy(model), "itself": model}[kind]
    if kind == "grouped":
        assistant.config.group_ratio = 5
    sequences, cache = with_cache(model, ids, assistant_model=assistant, **GROUPED)
    assert torch.equal(sequences, expected)
    assert cache.get_seq_length() == model.group(ids, group_ratio=6).inputs_embeds.shape[1] + NEW - 1


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3, "num_return_sequences": 2},
        {"num_beams": 4, "cache_implementation": "static"},
        {"do_sample": True, "num_return_sequences": 3},
        {"guidance_scale": 2.0, "negative_prompt_ids": torch.tensor([[40, 41, 42]])},
    ],
    ids=["beams", "static beams", "samples", "negative prompt"],
)
def test_search_matches_stock_on_the_same_embeddings(model, stock, ids, expected, options):
    embeds = model.group(ids, group_ratio=6).inputs_embeds
    torch.manual_seed(0)
    replies = stock.generate(inputs_embeds=embeds, max_new_tokens=NEW, **options)
    torch.manual_seed(0)
    sequences = model.generate(ids, **GROUPED, **options)
    assert torch.equal(sequences, torch.cat([ids.expand(len(replies), -1), replies], 1))
    assert not torch.equal(sequences, expected)


@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 2}, {"cache_implementation": "static"}, {"prefill_chunk_size": 32}, {"group_policy": "words"}],
    ids=str,
)
@pytest.mark.parametrize("has_mask", [True, False])
def test_a_padded_row_gives_what_it_gives_alone(model, tokenizer, options, has_mask):
    rows = [chat(tokenizer, text) for text in (f"{STORY}\n\n{QUESTION}", QUESTION, f"Who is Wilson?\n\n{story(20)}")]
    batch = tokenizer.pad({"input_ids": [row[0] for row in rows]}, return_tensors="pt")
    mask = batch.attention_mask if has_mask else None
    together = model.generate(batch.input_ids, attention_mask=mask, **GROUPED, **options)
    for row, reply in zip(rows, together[:, -NEW:], strict=True):
        assert torch.equal(model.generate(row, **GROUPED, **options)[0, -NEW:], reply)


def test_callbacks_see_the_full_ids(model, ids, expected):
    streamed, processed = [], []

    class Streamer:
        def put(self, value):
            streamed.extend(value.flatten().tolist())

        def end(self):
            streamed.append("end")

    def process(input_ids, scores):
        processed.append(input_ids)
        return scores

    def stop(input_ids, scores, **kwargs):
        return torch.tensor([torch.equal(input_ids, expected[:, :-4])])

    output = model.generate(ids, streamer=Streamer(), logits_processor=[process], stopping_criteria=[stop], **GROUPED)
    assert torch.equal(output, expected[:, :-4])
    assert streamed == [*output[0].tolist(), "end"]
    assert torch.equal(processed[0], ids)


def test_a_static_cache_is_sized_in_positions(model, ids):
    _, cache = with_cache(model, ids, cache_implementation="static", **GROUPED)
    assert cache.layers[0].keys.shape[2] < ids.shape[1] / 3


@pytest.mark.parametrize("first", [{}, {"prompt_lookup_num_tokens": 4}, {"cache": "static"}], ids=str)
@pytest.mark.parametrize("name", ["cache", "past_key_values"])
def test_continuing_a_reply_reuses_the_cache(model, ids, expected, first, name, monkeypatch):
    if "cache" in first:
        first = {name: StaticCache(config=model.config, max_cache_len=400)}
    begun, cache = with_cache(model, ids, group_ratio=6, max_new_tokens=5, **first)
    monkeypatch.setattr(model, "group", lambda *args, **kwargs: pytest.fail("regrouped"))
    assert torch.equal(model.generate(begun, max_new_tokens=NEW - 5, **{name: copy.deepcopy(cache)}), expected)
    monkeypatch.undo()
    assert torch.equal(model.generate(ids, **GROUPED, **{name: cache}), expected)


def test_a_reply_that_passes_the_short_limit_stays_ungrouped(model, stock, tokenizer, ids):
    short = torch.cat([ids[:, :480], ids[:, -30:]], 1)
    begun, cache = with_cache(model, short, group_ratio=6, max_new_tokens=5)
    assert torch.equal(model.generate(begun, cache=cache, **GROUPED), stock.generate(short, max_new_tokens=5 + NEW))


@pytest.mark.parametrize("is_static", [False, True])
@pytest.mark.parametrize("ratios", [(6, 6), (1, 6), (6, 1)])
def test_a_new_turn_gives_what_a_fresh_call_gives(model, tokenizer, ids, is_static, ratios):
    cache = StaticCache(config=model.config, max_cache_len=2000) if is_static else DynamicCache(config=model.config)
    begun = model.generate(ids, cache=cache, group_ratio=ratios[0], max_new_tokens=5)
    follow_up = tokenizer("<|im_end|>\n", return_tensors="pt").input_ids, chat(tokenizer, "Who is Mary Sutherland?")
    longer, options = torch.cat([begun, *follow_up], 1), {"group_ratio": ratios[1], "max_new_tokens": NEW}
    assert torch.equal(model.generate(longer, cache=cache, **options), model.generate(longer, **options))


def test_text_added_to_a_plain_prompt_regroups(model, tokenizer):
    begun, cache = with_cache(model, tokenizer(f"{STORY}\n\n{QUESTION}", return_tensors="pt").input_ids, **GROUPED)
    longer = torch.cat([begun, tokenizer("\n\nWho is Mary Sutherland?", return_tensors="pt").input_ids], 1)
    assert torch.equal(model.generate(longer, cache=cache, **GROUPED), model.generate(longer, **GROUPED))


def test_a_cached_prefix_does_not_change_the_reply(model, ids, expected):
    with torch.no_grad():
        cache = model(ids[:, :40], use_cache=True)[CACHE_ARGUMENT]
    assert torch.equal(model.generate(ids, cache=cache, **GROUPED), expected)


def test_pipeline(model, tokenizer, expected):
    generator = pipeline("text-generation", model=model, tokenizer=tokenizer)
    messages = [{"role": "user", "content": f"{STORY}\n\n{QUESTION}"}]
    result = generator(messages, do_sample=False, return_tensors=True, **GROUPED)
    assert result[0]["generated_token_ids"] == expected[0].tolist()


@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}], ids=str)
def test_two_threads(model, ids, options):
    def reply(ratio):
        return model.generate(ids, group_ratio=ratio, max_new_tokens=NEW, **options).tolist()

    ratios = [1, 3, 6, 9] * 3
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(reply, ratios)) == [reply(ratio) for ratio in ratios]


@pytest.mark.filterwarnings("ignore:Using the model-agnostic default")
def test_a_prompt_may_exceed_the_window_only_before_grouping(model, tokenizer):
    ids = chat(tokenizer, f"{story(1000)}\n\n{QUESTION}")
    assert ids.shape[1] > model.config.max_position_embeddings
    assert model.generate(ids, group_ratio="fit").shape[1] == ids.shape[1] + 20
    for too_long, ratio in (
        (ids, 1),
        (ids, 1.1),
        (ids, "auto"),
        (chat(tokenizer, f"{EXCERPT}\n\nSummarise this."), "auto"),
    ):
        with pytest.raises(ValueError, match="window is 4096"):
            model.generate(too_long, group_ratio=ratio, max_new_tokens=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group_ratio": 0.5}, "group_ratio"),
        ({"group_ratio": 0}, "group_ratio"),
        ({"group_ratio": float("nan")}, "group_ratio"),
        ({"group_ratio": "fast"}, "group_ratio"),
        ({"group_policy": "pairs"}, "group_policy"),
        ({"group_threshold": 2}, "group_threshold"),
        ({"group_focus": "no"}, "group_focus"),
        ({"protected_mask": torch.ones(1, 3)}, "protected_mask has shape"),
        ({"token_healing": True}, "token_healing"),
        ({"prompt_length": 5}, "prompt_length"),
    ],
)
def test_bad_arguments_are_named(model, ids, options, message):
    with pytest.raises(ValueError, match=message):
        model.generate(ids, **GROUPED | options)


def test_only_new_ids_cannot_continue_a_grouped_cache(model, ids):
    begun, cache = with_cache(model, ids, **GROUPED)
    with pytest.raises(ValueError, match="pass all the ids"):
        model.generate(begun[:, -1:], attention_mask=torch.ones_like(begun), cache=cache, max_new_tokens=1)


def test_yarn_reaches_past_the_configs_positions(tmp_path):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512, "rope_theta": 1e4}
    folder = write_stock_folder(tmp_path, "qwen3", max_position_embeddings=512, rope_parameters=rope)
    (model, tokenizer), stock = load_grouped(str(folder)), AutoModelForCausalLM.from_pretrained(folder)
    ids = chat(tokenizer, f"{STORY}\n\n{QUESTION}")
    assert torch.equal(model.generate(ids, max_new_tokens=4), stock.generate(ids, max_new_tokens=4))
    assert model.group(ids.repeat(1, 2)).skimmed.any()
    with pytest.raises(ValueError, match="window is 2048"):
        model.generate(ids.repeat(1, 4))


@pytest.mark.parametrize("method", [PromptTuningConfig, PrefixTuningConfig])
def test_virtual_tokens_give_stocks_reply(model, stock, tokenizer, method):
    inputs, replies = tokenizer(f"{story(30)}\n\n{QUESTION}", return_tensors="pt"), []
    for base in (stock, model):
        torch.manual_seed(0)
        tuned = get_peft_model(copy.deepcopy(base), method(task_type="CAUSAL_LM", num_virtual_tokens=4))
        replies.append(tuned.generate(**inputs, max_new_tokens=4))
    assert torch.equal(*replies)
    with pytest.raises(ValueError, match="virtual tokens"):
        tuned.generate(**inputs, group_ratio=4)
