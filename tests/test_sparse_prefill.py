"""Sparse prefill and the focus against the base model under a naive mask, and prefix caching against empty caches."""

import copy

import pytest
import torch
from samples import EXCERPT, FACT, QUESTION, chat, close, run_naive_forward, story, train_tokenizer, write_stock_folder
from transformers import DynamicCache, StaticCache

from longreach.common import cpu_kernels
from longreach.common.compat import CACHE_ARGUMENT
from longreach.convert.grouped import load_grouped
from longreach.grouping import execution_plan

NEW = 8
LONG = story(40, fact_at=20)
OTHER_QUESTION = "Who is Jabez Wilson?"


@pytest.fixture(scope="module")
def ids(tokenizer):
    return chat(tokenizer, f"{LONG}\n\n{QUESTION}")


def naive_forward(model, stock, ids, reply=(), **options):
    return run_naive_forward(stock, model.group(ids), reply, **options)


@pytest.fixture(scope="module")
@torch.no_grad()
def expected(model, stock, ids):
    reply = []
    for _ in range(NEW):
        reply.append(naive_forward(model, stock, ids, reply).logits[0, -1].argmax().item())
    return torch.cat([ids, torch.tensor([reply])], 1)


def call(model, ids, **options):
    """The ids, the logits of each step, and the cache."""
    options = {"max_new_tokens": NEW, "output_logits": True, "return_dict_in_generate": True} | options
    output = model.generate(ids, **options)
    return output.sequences, torch.stack(output.logits), output[CACHE_ARGUMENT]


@pytest.fixture
def positions_read(model):
    counts = []
    hook = model.model.layers[0].mlp.register_forward_hook(lambda _, inputs, __: counts.append(inputs[0].shape[1]))
    yield counts
    hook.remove()


def test_default_plan_is_sparse_and_focused_and_adds_no_tokens(model, stock, tokenizer, ids, expected):
    plan = model.group(ids)
    assert plan.starts.all()
    assert plan.skimmed.sum() > 1500
    assert FACT in tokenizer.decode(ids[plan.focused])
    assert torch.equal(plan.ids, ids)
    assert not plan.repeated.any()
    assert not torch.allclose(call(model, ids)[1][0], call(model, ids, group_focus=False)[1][0], atol=1e-2)
    assert QUESTION in tokenizer.decode(ids[~plan.skimmed])
    assert not torch.equal(stock.generate(plan.ids, max_new_tokens=NEW)[:, -NEW:], expected[:, -NEW:])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"group_ratio": "fit"},
        {"disable_compile": True},
        {"disable_compile": True, "prefill_chunk_size": 100},
        {"use_cache": False},
        {"cache_implementation": "static"},
        {"prefill_chunk_size": 100},
        {"prompt_lookup_num_tokens": 4},
        {"do_sample": True, "top_k": 1},
    ],
    ids=str,
)
def test_option_keeps_the_naive_reply(model, ids, expected, options):
    assert torch.equal(model.generate(ids, max_new_tokens=NEW, **options), expected)


@pytest.mark.parametrize("kind", ["stock", "grouped", "itself"])
def test_assistant_model(model, stock, ids, expected, kind):
    assistant = {"stock": stock, "grouped": copy.deepcopy(model), "itself": model}[kind]
    assert torch.equal(model.generate(ids, assistant_model=assistant, max_new_tokens=NEW), expected)


def test_beams_with_any_cache_are_those_without_one(model, tokenizer, ids):
    options = {"num_beams": 2, "num_return_sequences": 2, "max_new_tokens": 4}
    beams, cache = (
        model.generate(ids, use_cache=False, **options),
        call(model, chat(tokenizer, f"{LONG}\n\n{OTHER_QUESTION}"))[2],
    )
    assert torch.equal(model.generate(ids, **options), beams)
    for _ in range(2):
        assert torch.equal(model.generate(ids, cache=cache, **options), beams)


@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}, {"prefill_chunk_size": 200}], ids=str)
def test_a_padded_row_gives_what_it_gives_alone(model, tokenizer, ids, options):
    rows = [ids, chat(tokenizer, QUESTION), chat(tokenizer, f"Summarise this.\n\n{story(25)}")]
    batch = tokenizer.pad({"input_ids": [row[0] for row in rows]}, return_tensors="pt")
    together = call(model, batch.input_ids, attention_mask=batch.attention_mask, **options)[1]
    for number, row in enumerate(rows):
        close(together[:, number], call(model, row)[1][:, 0])


@pytest.mark.parametrize("checkpointing", [False, True])
def test_forward_and_its_gradients_are_the_naive_ones(model, stock, ids, checkpointing):
    model, stock = copy.deepcopy(model).train(), copy.deepcopy(stock)
    if checkpointing:
        model.gradient_checkpointing_enable()
    logits = model(ids, prompt_length=ids.shape[1], use_cache=False).logits, naive_forward(model, stock, ids).logits
    close(*logits)
    for each in logits:
        each[0, -20:].logsumexp(-1).mean().backward()
    close(*(each.model.layers[0].self_attn.k_proj.weight.grad for each in (model, stock)))


@torch.no_grad()
def test_attentions_and_hidden_states_have_a_column_per_position(model, stock, ids):
    model, stock, wanted = (
        *map(copy.deepcopy, (model, stock)),
        {"output_attentions": True, "output_hidden_states": True},
    )
    for each in (model, stock):
        each.set_attn_implementation("eager")
    ours = model.generate(ids, max_new_tokens=1, return_dict_in_generate=True, **wanted)
    theirs = naive_forward(model, stock, ids, **wanted)
    close(ours.attentions[0], theirs.attentions)
    torch.testing.assert_close(ours.hidden_states[0], theirs.hidden_states, atol=2e-2, rtol=1e-3)


def test_a_compiled_model_skims_alike(model, ids, expected):
    torch.compiler.reset()
    model = copy.deepcopy(model)
    model.forward = torch.compile(model.forward, backend="eager")
    assert torch.equal(model.generate(ids, max_new_tokens=1), expected[:, : 1 - NEW])


def test_a_model_with_layers_on_disk_skims_alike(model, grouped_folder, ids, expected, tmp_path):
    places = dict.fromkeys(("lm_head", "model.embed_tokens", "model.norm", "model.rotary_emb"), "cpu")
    places |= {"model.grouper": "cpu", "model.layers.0": "cpu", "model.layers.1": "disk"}
    offloaded = type(model).from_pretrained(grouped_folder, device_map=places, offload_folder=tmp_path)
    assert torch.equal(offloaded.generate(ids, max_new_tokens=NEW), expected)
    for settings in ({"group_ratio": 4}, {"group_policy": "words"}):
        assert torch.equal(*(each.generate(ids, max_new_tokens=2, **settings) for each in (offloaded, model)))


@pytest.mark.needs_hardware
@pytest.mark.parametrize("use_bfloat16", [True, False])
def test_int8_prefill_is_close_to_float32_and_independent_of_cache_and_batch(tmp_path, monkeypatch, use_bfloat16):
    if not cpu_kernels.HAS_INT8 or (use_bfloat16 and not cpu_kernels.HAS_BFLOAT16):
        pytest.skip("this processor lacks the instructions")
    sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "attention_bias": True}
    model, tokenizer = load_grouped(str(write_stock_folder(tmp_path, "qwen3", train_tokenizer(), **sizes)))
    for name, weight in model.named_parameters():
        weight.data *= 0.15 if "proj" in name else 1  # large random weights would magnify any rounding
    ids, other_ids = (chat(tokenizer, f"{LONG}\n\n{query}") for query in (QUESTION, OTHER_QUESTION))
    monkeypatch.setattr(execution_plan, "HAS_BFLOAT16", use_bfloat16)
    logits, cache = call(model, ids)[1], call(model, other_ids)[2]
    reused_logits, module_logits = call(model, ids, cache=cache)[1], call(model, ids, disable_compile=True)[1]
    batch = tokenizer.pad({"input_ids": [other_ids[0], ids[0]]}, padding_side="left", return_tensors="pt")
    padded_logits, other_logits = (
        call(model, batch.input_ids, attention_mask=batch.attention_mask)[1],
        call(model, other_ids)[1],
    )
    monkeypatch.setattr(execution_plan, "MIN_HIDDEN_SIZE", 10**6)
    float32_logits = call(model, ids)[1]
    int8_error = (logits[0] - float32_logits[0]).norm()
    assert 0 < int8_error < 0.02 * float32_logits[0].norm()
    close(reused_logits, logits)
    # float32 rounding may move a value to the next int8 step.
    assert (module_logits[0] - logits[0]).norm() < int8_error / 2
    assert (padded_logits[0, :1] - other_logits[0]).norm() < int8_error / 2


@pytest.mark.parametrize(
    "asked",
    [
        "How many times did the lighthouse keeper bury his zither?",
        "Copy the sentence about the lighthouse keeper and his zither.",
        "Can you rewrite this so that the lighthouse keeper buries no zither?",
        "List the places where the lighthouse keeper buried his zither.",
        "Put the lighthouse keeper's zither in capitals.",
        "What is this about?",
        "Say the same thing in your own words.",
    ],
)
def test_no_focus_where_it_would_mislead(model, tokenizer, asked):
    ids = chat(tokenizer, f"{LONG}\n\n{asked}")
    plan = model.group(ids)
    assert not plan.focused.any()
    assert plan.skimmed.sum() > 1500


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
def test_text_is_skimmed_and_focused_in_any_turn(model, tokenizer, role):
    messages = [{"role": "user", "content": "Hello."}] * (role != "system") + [{"role": role, "content": LONG}]
    messages += [{"role": "assistant", "content": "I have read it."}, {"role": "user", "content": QUESTION}]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").input_ids
    plan = model.group(ids)
    assert LONG in tokenizer.decode(ids[plan.skimmed])
    assert FACT in tokenizer.decode(ids[plan.focused])


def test_the_focus_never_takes_a_prompt_past_the_window(model, ids, monkeypatch):
    monkeypatch.setattr(model.config, "max_position_embeddings", ids.shape[1] + NEW)
    assert model.generate(ids, max_new_tokens=NEW).shape[1] == model.config.context_window


@pytest.mark.parametrize("in_system_turn", [False, True])
def test_past_the_window_auto_refuses_and_fit_fills_it(model, tokenizer, in_system_turn):
    text = story(1000, fact_at=70)
    ids = chat(tokenizer, QUESTION, system=text) if in_system_turn else chat(tokenizer, f"{text}\n\n{QUESTION}")
    with pytest.raises(ValueError, match=r'window is 4096.*"fit"'):
        model.generate(ids, max_new_tokens=1)
    plan = model.group(ids, group_ratio="fit")
    assert 0.75 * 4096 < plan.ids.shape[1] <= 0.875 * 4096
    assert FACT in tokenizer.decode(ids[~plan.folded])


@pytest.mark.parametrize(
    "ratios", [("auto", "auto"), (1, 1), (1, "auto"), ("auto", 1), (4, "auto"), ("auto", 4), (4, 4)]
)
@pytest.mark.parametrize("is_static", [False, True])
def test_another_questions_cache_gives_a_fresh_calls_logits(model, tokenizer, ids, ratios, is_static, positions_read):
    cache = StaticCache(config=model.config, max_cache_len=3000) if is_static else DynamicCache(config=model.config)
    call(model, chat(tokenizer, f"{LONG}\n\n{OTHER_QUESTION}"), cache=cache, group_ratio=ratios[0])
    positions_read.clear()
    reused = call(model, ids, cache=cache, group_ratio=ratios[1])[1]
    if ratios in (("auto", "auto"), (1, 1)) and not is_static:
        assert sum(positions_read) < 400
    close(reused, call(model, ids, group_ratio=ratios[1])[1])


@pytest.mark.parametrize("ratio", ["auto", 1])
def test_one_cache_serves_a_run_of_related_and_unrelated_prompts(model, tokenizer, ratio):
    cache, first = DynamicCache(config=model.config), f"{LONG}\n\n{QUESTION}"
    for turns in (
        [first],
        [first],
        [first, "Under a tree.", OTHER_QUESTION],
        [first, "Under a tree.", OTHER_QUESTION, "A pawnbroker.", "Summarise it."],
        [f"{LONG}\n\nSummarise this."],
        [f"{story(30, fact_at=20)}\n\nSummarise this."],
        [first.replace("walnut", "cherry")],
        [EXCERPT[-6000:]],
        [QUESTION],
        [first],
    ):
        ids = chat(tokenizer, *turns)
        close(call(model, ids, cache=cache, group_ratio=ratio)[1], call(model, ids, group_ratio=ratio)[1])


def test_a_ratio_does_not_outlive_its_call_in_the_cache(model, ids, expected):
    assert torch.equal(call(model, ids, cache=call(model, ids, group_ratio=6)[2])[0], expected)


def test_the_next_turn_reads_only_what_is_new(model, tokenizer, ids, positions_read):
    cache = call(model, ids)[2]
    positions_read.clear()
    call(model, chat(tokenizer, f"{LONG}\n\n{QUESTION}", "Under a tree.", OTHER_QUESTION), cache=cache)
    assert sum(positions_read) < 450


def test_a_reply_goes_on_from_its_cache_even_if_it_was_edited(model, ids, expected):
    begun, _, cache = call(model, ids, max_new_tokens=4)
    assert torch.equal(call(model, begun, cache=copy.deepcopy(cache), max_new_tokens=NEW - 4)[0], expected)
    begun[0, -3] += 1
    whole = model(begun, prompt_length=ids.shape[1]).logits[:, -1]
    close(call(model, begun, cache=cache)[1][0], whole)


@pytest.mark.parametrize("name", ["attention_mask", "request_mask", "protected_mask"])
@pytest.mark.parametrize("is_given_first", [False, True])
def test_a_changed_mask_is_heeded(model, ids, name, is_given_first):
    mask = torch.zeros_like(ids).index_fill(1, torch.arange(40), 1)
    masks = [{}, {name: 1 - mask if name == "attention_mask" else mask}]
    first, second = ({"group_ratio": 4} | each for each in (masks[::-1] if is_given_first else masks))
    _, earlier, cache = call(model, ids, **first)
    fresh = call(model, ids, **second)[1]
    assert not torch.allclose(earlier, fresh, atol=1e-2)
    close(call(model, ids, cache=cache, **second)[1], fresh)


@pytest.mark.parametrize(
    ("query", "has_focus"), [("Which invoice appears twice?", False), ("Which port has invoice 417?", True)]
)
def test_records_are_focused_only_if_the_query_names_one(model, tokenizer, query, has_focus):
    rows = (f"| invoice {number} | Riga | 5 |" for number in range(410, 420))
    input_ids = chat(tokenizer, "\n".join([LONG, "", *rows, "", query]))
    assert model.group(input_ids).focused.any() == has_focus
