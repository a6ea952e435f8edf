"""What holds for any grouping, and each policy against a naive version."""

import copy
import math
import random
from itertools import pairwise

import pytest
import torch
from samples import EXCERPT, QUESTION, STORY, chat
from transformers import AutoModelForCausalLM

from longreach.common.tensor_ops import get_span_indices
from longreach.convert.grouped.tokenizer_facts import _flags
from longreach.grouping.policies.relevance import keep_best
from longreach.grouping.retrieval.token_table import Break, Flag, cut_long_spans

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def groups_of(starts):
    edges = [*starts.nonzero()[:, 0].tolist(), len(starts)]
    return [slice(start, stop) for start, stop in pairwise(edges)]


@pytest.mark.parametrize("policy", ["relevance", "words"])
@pytest.mark.parametrize("seed", range(12))
def test_order_protection_and_budget(model, tokenizer, policy, seed):
    generator = random.Random(seed)
    start = generator.randrange(5000)
    text = EXCERPT[start : start + generator.randrange(4000, 8000)]
    text = generator.choice([text, text.replace("\n", ""), text.replace(" ", "\n"), text.replace(" ", "")[:3000]])
    ids = chat(tokenizer, generator.choice([f"{text}\n\n{QUESTION}", f"{QUESTION}\n\n{text}"]), system="Be brief.")
    protected = torch.zeros_like(ids, dtype=torch.bool)
    protected[0, generator.sample(range(ids.shape[1]), 5)] = True
    ratio = generator.choice([1.01, 1.5, 2, 3.7, 5])

    grouped = model.group(ids, group_ratio=ratio, group_policy=policy, protected_mask=protected)
    groups, index = groups_of(grouped.starts[0]), grouped.token_index[0]
    assert groups[0].start == 0
    assert len(groups) == grouped.inputs_embeds.shape[1] <= math.ceil(ids.shape[1] / ratio)
    assert index.tolist() == [group.start if group.stop == group.start + 1 else -1 for group in groups]
    assert set((protected | (ids < 3))[0].nonzero()[:, 0].tolist()) <= set(index.tolist())
    assert torch.equal(grouped.inputs_embeds[0, index >= 0], model.model.embed_tokens(ids[0, index[index >= 0]]))


@pytest.mark.parametrize("policy", ["relevance", "words"])
@pytest.mark.parametrize("ratio", ["auto", 4, 1e9])
@pytest.mark.parametrize(
    "text", [" " * 900, "\n" * 900, "x" * 900, "<|im_end|>" * 600, "?" * 900, "😀" * 300], ids=range(6)
)
def test_degenerate_text(model, tokenizer, policy, ratio, text):
    for ids in (
        chat(tokenizer, text),
        chat(tokenizer, text, "Yes.", ""),
        tokenizer(text, return_tensors="pt").input_ids,
    ):
        grouped = model.group(ids, group_ratio=ratio, group_policy=policy)
        assert grouped.inputs_embeds.isfinite().all()
        assert grouped.token_index[0, -1] == ids.shape[1] - 1


def test_when_protected_tokens_exceed_the_budget_the_rest_gets_its_share(model, tokenizer):
    ids = chat(tokenizer, f"{STORY}\n\n{QUESTION}", system=STORY)
    protected = chat(tokenizer, QUESTION, system=STORY).shape[1]
    share = (ids.shape[1] - protected) / 4
    assert protected + share / 2 < model.group(ids, group_ratio=4).inputs_embeds.shape[1] <= protected + share + 2


def test_a_folded_group_starts_near_the_ellipsis(model, tokenizer):
    ids = chat(tokenizer, f"{STORY}\n\n{QUESTION}")
    grouped, embeds = model.group(ids, group_ratio=6), model.model.embed_tokens(ids[0])
    anchor = model.model.embed_tokens(torch.tensor(tokenizer.encode(" ..."))).mean(0)
    expected = [
        embeds[group][0] if len(embeds[group]) == 1 else anchor + embeds[group].mean(0) - embeds.mean(0)
        for group in groups_of(grouped.starts[0])
    ]
    torch.testing.assert_close(grouped.inputs_embeds[0], torch.stack(expected))


def test_a_request_that_names_nothing_keeps_the_opening(model, tokenizer):
    ids = chat(tokenizer, f"{STORY}\n\nSummarise this.")
    folded = model.group(ids, group_ratio=2).folded[0].nonzero()[:, 0]
    assert folded[0] > 0.35 * ids.shape[1]
    assert len(folded) > 0.45 * ids.shape[1]


def test_a_trained_adapter_changes_only_real_groups(model, tokenizer):
    ids, trained = chat(tokenizer, f"{STORY}\n\n{QUESTION}"), copy.deepcopy(model)
    trained.model.grouper.adapter.contract.weight.normal_()
    before, after = model.group(ids, group_ratio=6), trained.group(ids, group_ratio=6)
    assert torch.equal((before.inputs_embeds != after.inputs_embeds).any(-1), before.token_index < 0)


@pytest.mark.parametrize("threshold", [0.0, 0.003, 0.1, 1.0])
def test_words_against_layer_zero_of_the_stock_model(model, tokenizer, stock_folder, threshold):
    ids = chat(tokenizer, f"{STORY}\n\n{QUESTION}")
    eager, captured = AutoModelForCausalLM.from_pretrained(stock_folder, attn_implementation="eager"), []
    eager.model.layers[0].self_attn.register_forward_hook(lambda module, inputs, outputs: captured.extend(outputs))
    eager(ids)
    outputs, attention, embeds = captured[0][0], captured[1][0].mean(0), eager.model.embed_tokens(ids[0])

    texts = [tokenizer.decode(token) for token in ids[0]]
    first = len(tokenizer.encode("<|im_start|>user\n"))
    last = len(texts) - len(tokenizer.encode(f"\n\n{QUESTION}<|im_end|>\n<|im_start|>assistant\n"))
    starts = torch.ones(len(texts), dtype=torch.bool)
    for i in range(first + 1, last):
        continues_word = not texts[i][0].isspace() and not texts[i - 1][-1].isspace()
        if (continues_word or attention[i, i - 1] > threshold) and "\n" not in texts[i - 1] + texts[i]:
            starts[i] = False

    grouped = model.group(ids, group_policy="words", group_threshold=threshold)
    assert torch.equal(grouped.starts[0], starts)
    for group, vector in zip(groups_of(starts), grouped.inputs_embeds[0], strict=True):
        if group.stop > group.start + 1:
            torch.testing.assert_close(vector, outputs[group].mean(0) + embeds[group].mean(0), atol=1e-3, rtol=0)


@pytest.mark.parametrize("seed", range(20))
def test_keep_best_against_adding_units_one_by_one(seed):
    torch.manual_seed(seed)
    priority, lengths, free, room = torch.rand(40), torch.randint(1, 30, (40,)), torch.rand(40) > 0.15, 10 * seed

    def positions(kept):
        folded = (free & ~kept).tolist()
        return lengths[kept].sum() + sum(
            now and not before for before, now in zip([False, *folded], folded, strict=False)
        )

    nothing = kept = torch.zeros_like(free)
    for unit in priority.argsort(descending=True):
        if free[unit] and lengths[unit] <= room:
            more = kept.index_fill(0, unit, True)
            if positions(more) - positions(nothing) > room:
                break
            kept = more
    assert torch.equal(keep_best(priority, lengths, free, free, room), kept)


def test_long_spans_are_cut_at_the_strongest_break_nearby():
    starts, breaks = torch.arange(120) == 0, torch.ones(120, dtype=torch.long)
    assert get_span_indices(cut_long_spans(starts, breaks, limit=40)).bincount().tolist() == [40, 40, 40]
    breaks[[2, 33, 90]] = 3
    assert cut_long_spans(starts, breaks, limit=40).nonzero()[:, 0].tolist() == [0, 33, 90]


def test_matching_in_blocks_selects_alike(model, tokenizer, monkeypatch):
    lines = "\n".join(f"order {10_007 * number % 9973} went to bay {number}" for number in range(300))
    ids = chat(tokenizer, f"{STORY}\n{lines}\n\n{QUESTION} And which bay had order 3400?")
    expected = model.group(ids, group_ratio=12).starts
    monkeypatch.setattr("longreach.grouping.retrieval.scoring.MAX_BLOCK_CELLS", 2500)
    assert torch.equal(model.group(ids, group_ratio=12).starts, expected)


@pytest.mark.parametrize("word", ["है", "में", "ที่", "े"])
def test_a_token_that_ends_in_a_combining_mark_is_a_word(word):
    assert _flags([word])[0] & (Flag.LETTER_LAST | Flag.FUNCTION_WORD) == Flag.LETTER_LAST


def test_other_scripts_sentence_ends_break_a_prompt(model, tokenizer):
    ids = tokenizer("ሰላም ነው። ደህና ነኝ። እሺ", return_tensors="pt").input_ids[0]
    assert (model.model.grouper.table(ids).breaks() >= Break.SENTENCE).sum() == 3
