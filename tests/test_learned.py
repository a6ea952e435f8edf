"""The policy `learned`, with random weights in place of trained ones, beside a naive version on the stock model."""

import copy
import math
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
import torch
from samples import FACT, QUESTION, STORY, build_naive_mask, chat, run, story, write_stock_folder
from transformers import AutoModelForCausalLM, DynamicCache

from longreach.common import cpu_kernels
from longreach.convert.grouped import load_grouped
from longreach.convert.serving import PromptGrouper
from longreach.data.chat import chat_prompt
from longreach.grouping import execution_plan
from longreach.grouping.lora import LORA_SCALE
from longreach.grouping.policies.learned import SLOTS
from longreach.modeling_grouped import BACKBONES
from longreach.serve.engine import Engine, Job

LONG = story(60)
SUMMARY = "Summarise this."


def merging_model(folder, **settings):
    merging = {"policy": "learned", "depth": 1, "rank": 4}
    model, tokenizer = load_grouped(str(folder), group_policy="learned", group_merging=merging, **settings)
    torch.manual_seed(0)
    for part in (model.model.grouper.lora, model.model.grouper.policies.learned):
        for weights in part.parameters():
            weights.data.normal_(std=0.1)
    return model, tokenizer


@pytest.fixture(scope="module")
def merging(stock_folder):
    return merging_model(stock_folder)[0]


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def naive_logits(model, stock, ids, plan):
    policy, starts, text = model.model.grouper.policies.learned, plan.starts[0], []
    states = stock(
        ids, attention_mask=build_naive_mask(ids.shape[1], ids.shape[1]), output_hidden_states=True
    ).hidden_states
    edges = [*starts.nonzero()[:, 0].tolist(), len(starts)]
    for start, stop in list(pairwise(edges))[: len(plan.merged_states[0])]:
        members, slots = states[1][0, start:stop], torch.zeros(SLOTS, stock.config.hidden_size)
        for steps_back, member in enumerate(members.flip(0)):
            slots[min(steps_back, SLOTS - 1)] += member / member.square().mean().sqrt()
        mean = members.mean(0)
        pooled = mean + mean.square().mean().sqrt() * policy.slots(slots.flatten()) / SLOTS**0.5
        text.append(mean if len(members) == 1 else policy.adapter(pooled))

    reader = copy.deepcopy(stock)
    for low_rank in model.model.grouper.lora.values():
        reader.model.layers.get_submodule(low_rank.path).weight += (
            LORA_SCALE * low_rank.up.weight @ low_rank.down.weight
        )
    reader.model.layers[1].register_forward_pre_hook(
        lambda _, inputs: torch.cat([torch.stack(text)[None], inputs[0][:, len(text) :]], 1)
    )
    held = plan.ids.masked_scatter(plan.ids < 0, ids[0][~starts & starts.roll(-1)])
    return reader(held, attention_mask=build_naive_mask(held.shape[1], plan.sparse_prefix_lengths[0])).logits


@pytest.mark.parametrize("has_gradients", [False, True])
@pytest.mark.parametrize("request_text", [QUESTION, SUMMARY])
def test_it_reads_as_the_naive_version_does(merging, stock, tokenizer, request_text, has_gradients):
    ids = chat(tokenizer, f"{LONG}\n\n{request_text}")
    plan = merging.group(ids, group_ratio=2)
    assert plan.sparse_prefix_lengths[0] > 800
    assert (FACT in tokenizer.decode(ids[plan.repeated])) == (request_text == QUESTION)
    expected = naive_logits(merging, stock, ids, plan)
    with torch.set_grad_enabled(has_gradients):
        logits = merging(ids, prompt_length=ids.shape[1], group_ratio=2).logits
    torch.testing.assert_close(logits, expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("ratio", [1.01, 1.5, 2, 3.3, 4, 5, 7, 20])
def test_it_keeps_its_budget_and_the_request(merging, tokenizer, ratio):
    for text in (STORY, LONG, "7 " * 600):
        ids = chat(tokenizer, f"{text}\n\n{QUESTION}")
        plan = merging.group(ids, group_ratio=ratio)
        assert plan.ids.shape[1] <= math.ceil(ids.shape[1] / ratio)
        assert QUESTION in tokenizer.decode(ids[~plan.folded])
        assert plan.is_merged == (ratio < 6) or ratio == 5


def test_digits_share_positions_less_than_common_words(merging, tokenizer):
    ids = chat(tokenizer, f"{'and of the to a ' * 100}{'48213 ' * 30}\n\n{SUMMARY}")
    starts = merging.group(ids, group_ratio=2).starts
    is_digit = torch.tensor([[tokenizer.decode(token).strip().isdigit() for token in ids[0]]])
    assert starts[is_digit].float().mean() > 2 * starts[~is_digit].float().mean()


@pytest.mark.parametrize("ratio", [1, "auto", 16])
def test_other_prompts_are_read_as_by_an_untrained_model(merging, model, tokenizer, ratio):
    ids = chat(tokenizer, f"{LONG}\n\n{QUESTION}")
    options = {"prompt_length": ids.shape[1], "group_ratio": ratio}
    assert torch.equal(merging(ids, **options).logits, model(ids, **options).logits)


@pytest.mark.parametrize("ratio", ["auto", 2])
def test_the_focus_can_be_left_out(merging, tokenizer, ratio):
    ids = chat(tokenizer, f"{LONG}\n\n{QUESTION}")
    usual, without = (merging.group(ids, group_ratio=ratio, group_focus=focus) for focus in (True, False))
    assert (usual.focused if ratio == "auto" else usual.repeated).any()
    assert not (without.focused | without.repeated).any()
    assert torch.equal(without.starts, usual.starts)
    assert without.ids.shape[1] == without.starts.sum()


def test_an_untrained_model_selects(model, tokenizer):
    ids = chat(tokenizer, f"{STORY}\n\n{QUESTION}")
    assert torch.equal(model.group(ids, group_ratio=2, group_policy="learned").ids, model.group(ids, group_ratio=2).ids)


@pytest.mark.parametrize(
    "options",
    [{}, {"use_cache": False}, {"cache_implementation": "static"}, {"prompt_lookup_num_tokens": 3}],
    ids=str,
)
def test_generate_gives_what_forward_predicts(merging, tokenizer, options):
    ids = chat(tokenizer, f"{STORY}\n\n{QUESTION}")
    output = merging.generate(ids, max_new_tokens=8, min_new_tokens=8, group_ratio=2, **options)
    logits = merging(output[:, :-1], prompt_length=ids.shape[1], group_ratio=2, logits_to_keep=8).logits
    assert torch.equal(logits.argmax(-1), output[:, -8:])


@pytest.mark.parametrize("beams", [1, 2])
def test_rows_of_a_batch_and_threads_reply_as_they_would_alone(merging, tokenizer, beams):
    prompts = [chat(tokenizer, f"{text}\n\n{QUESTION}") for text in (STORY, FACT, LONG)]

    def reply(ids, **options):
        options |= {"max_new_tokens": 6, "min_new_tokens": 6, "num_beams": beams}
        return merging.generate(ids, group_ratio=2, **options)[:, -6:].tolist()

    alone = [reply(ids)[0] for ids in prompts]
    batch = tokenizer.pad({"input_ids": [ids[0] for ids in prompts]}, return_tensors="pt")
    assert reply(batch.input_ids, attention_mask=batch.attention_mask) == alone
    with ThreadPoolExecutor(3) as pool:
        assert [rows[0] for rows in pool.map(reply, prompts * 3)] == alone * 3


def test_a_cache_serves_the_next_request_and_misleads_no_other(merging, tokenizer):
    cache, read = DynamicCache(config=merging.config), []
    other = LONG.replace("Holmes", "Watson")
    calls = [(LONG, QUESTION, 2), (LONG, SUMMARY, 2), (other, SUMMARY, 2), (other, SUMMARY, 3)]
    calls += [(other, SUMMARY, "auto"), (other, SUMMARY, 2), (other, SUMMARY, 1)]
    for text, request_text, ratio in calls:
        ids = chat(tokenizer, f"{text}\n\n{request_text}")
        options = {"group_ratio": ratio, "max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
        fresh, lengths = merging.generate(ids, **options), []
        with merging.model.layers[0].register_forward_pre_hook(lambda _, x, to=lengths: to.append(x[0].shape[1])):
            reused = merging.generate(ids, past_key_values=cache, **options)
        torch.testing.assert_close(reused.logits, fresh.logits, atol=2e-3, rtol=0)
        read.append(sum(lengths))
    assert read[1] < 200 < 2000 < read[0]


def test_a_server_reuses_a_merged_text(stock_folder, merging):
    engine = Engine(*merging_model(stock_folder), budget=10**8, int8=False)
    for request_text in (SUMMARY, QUESTION):
        prompt, pieces = chat_prompt(engine.tokenizer, request_text, LONG), []
        outcome = engine.reply(Job(prompt, 4, grouping={"group_ratio": 2}), pieces.append)
    output = merging.generate(prompt.input_ids, request_mask=prompt.request_mask, group_ratio=2, max_new_tokens=4)
    assert "".join(pieces) == engine.tokenizer.decode(output[0, -4:], skip_special_tokens=True)
    assert outcome.cached_tokens > 800


@pytest.mark.needs_hardware
@pytest.mark.skipif(not cpu_kernels.HAS_INT8, reason="this processor lacks the instructions")
def test_lora_is_applied_in_int8_prefill(stock_folder, monkeypatch):
    model, tokenizer = merging_model(stock_folder)
    for name, weights in model.named_parameters():
        weights.data *= (
            0.15 if "proj" in name and "lora" not in name else 1
        )  # large random weights would magnify any rounding
    ids = chat(tokenizer, f"{STORY}\n\n{QUESTION}")
    options = {"prompt_length": ids.shape[1], "group_ratio": 2}
    exact = model(ids, **options).logits
    monkeypatch.setattr(execution_plan, "MIN_HIDDEN_SIZE", 0)
    monkeypatch.setattr(cpu_kernels, "MIN_INT8_FEATURES", 0)
    assert 0 < (model(ids, **options).logits - exact).norm() < 0.02 * exact.norm()
    for lora_layer in model.model.grouper.lora.values():
        lora_layer.up.weight.zero_()
    assert (model(ids, **options).logits - exact).norm() > 0.1 * exact.norm()


@pytest.mark.parametrize("backbone", BACKBONES)
def test_every_backbone_merges_and_reloads(backbone, tmp_path):
    from test_backbones import FIELDS

    model, tokenizer = merging_model(write_stock_folder(tmp_path / "stock", backbone, **FIELDS.get(backbone, {})))
    ids = chat(tokenizer, f"{STORY}\n\n{QUESTION}")
    assert model.group(ids, group_ratio=2).is_merged
    output = model.generate(ids, max_new_tokens=4, min_new_tokens=4, group_ratio=2)
    model.save_pretrained(tmp_path / "saved")
    reloaded = type(model).from_pretrained(tmp_path / "saved")
    logits = reloaded(output[:, :-1], prompt_length=ids.shape[1], group_ratio=2, logits_to_keep=4).logits
    assert torch.equal(logits.argmax(-1), output[:, -4:])


def test_a_folder_merges_with_offloaded_layers_and_selects_for_other_engines(merging, model, tokenizer, tmp_path):
    merging.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    places = {f"model.{name}": "cpu" for name in ("embed_tokens", "norm", "rotary_emb", "grouper", "layers.0")}
    places |= {"lm_head": "cpu", "model.layers.1": "disk"}
    offloaded = AutoModelForCausalLM.from_pretrained(
        tmp_path, trust_remote_code=True, device_map=places, offload_folder=tmp_path / "offload"
    )
    ids, options = chat(tokenizer, f"{STORY}\n\n{QUESTION}"), {"max_new_tokens": 4, "group_ratio": 2}
    assert torch.equal(offloaded.generate(ids, **options), merging.generate(ids, **options))
    embeds = PromptGrouper(str(tmp_path))(QUESTION, STORY, group_ratio=2)
    torch.testing.assert_close(embeds, model.group(ids, group_ratio=2).inputs_embeds[0])


def test_show_puts_the_focus_before_the_request(merging, tokenizer, tmp_path, capsys):
    merging.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "long.txt").write_text(LONG, encoding="utf-8")
    assert run("show", tmp_path, "--document", tmp_path / "long.txt", "--instruction", QUESTION, "--ratio", 2) == 0
    focus, after = capsys.readouterr().out.partition("⟪")[2].split("⟫")
    assert FACT in focus
    assert after.startswith(QUESTION)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_gradient_checkpointing_gives_the_same_gradients_for_a_mixed_batch(stock_folder, use_reentrant):
    model, tokenizer = merging_model(stock_folder)
    sequences = [chat(tokenizer, f"{text}\n\n{QUESTION}")[0] for text in (story(30), FACT)]
    batch = tokenizer.pad({"input_ids": sequences}, padding_side="left", return_tensors="pt")
    parameters = [*model.model.grouper.lora.parameters(), *model.model.grouper.policies.learned.parameters()]

    @torch.enable_grad()
    def compute_gradients():
        model.train().zero_grad()
        logits = model(**batch, prompt_length=batch.input_ids.shape[1], group_ratio=2, use_cache=False).logits
        logits[:, -8:].logsumexp(-1).mean().backward()
        return [parameter.grad for parameter in parameters]

    expected = compute_gradients()
    model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    assert all(gradient.any() for gradient in expected)
    torch.testing.assert_close(compute_gradients(), expected)
