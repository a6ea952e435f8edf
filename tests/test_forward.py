import copy

import pytest
import torch
from samples import QUESTION, STORY, chat, story

from longreach.convert.grouped import load_grouped


@pytest.fixture(scope="module")
def ids(tokenizer):
    return chat(tokenizer, f"{STORY}\n\n{QUESTION}")


def test_a_plain_forward_is_the_stock_model(model, stock, ids):
    assert torch.equal(model(ids).logits, stock(ids).logits)


def test_a_ratio_without_a_prompt_length_is_refused(model, ids):
    with pytest.raises(ValueError, match="prompt_length"):
        model(ids, group_ratio=4)


def test_told_the_prompt_length_it_scores_as_generate_does(model, ids):
    output = model.generate(ids, group_ratio=6, max_new_tokens=5, output_logits=True, return_dict_in_generate=True)
    options = {"prompt_length": ids.shape[1], "group_ratio": 6}
    logits = model(output.sequences, **options).logits
    torch.testing.assert_close(logits[:, -6:-1], torch.stack(output.logits, 1), atol=1e-3, rtol=0)
    torch.testing.assert_close(model.lm_head(model.model(output.sequences, **options).last_hidden_state), logits)


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_loss_of_a_padded_batch_is_that_of_its_rows(model, tokenizer, ids, side):
    reply = torch.tensor([50, 60, 70, 80])
    prompts = [ids[0], chat(tokenizer, f"{story(20)}\n\nWho is Wilson?")[0]]
    losses = []
    for prompt in prompts:
        logits = model(torch.cat([prompt, reply])[None], prompt_length=len(prompt), group_ratio=4).logits
        losses.append(torch.nn.functional.cross_entropy(logits[0, -5:-1], reply))

    rows = [torch.cat([prompt, reply]) for prompt in prompts]
    batch = tokenizer.pad({"input_ids": rows}, padding_side=side, return_tensors="pt")
    lengths = batch.attention_mask.cumsum(1).argmax(1) + 1 - len(reply)
    is_reply = (torch.arange(batch.input_ids.shape[1]) >= lengths[:, None]) & batch.attention_mask.bool()
    loss = model(
        **batch, labels=batch.input_ids.masked_fill(~is_reply, -100), prompt_length=lengths, group_ratio=4
    ).loss
    torch.testing.assert_close(loss, sum(losses) / 2, atol=1e-3, rtol=0)


def test_the_adapter_and_the_front_attention_get_gradients(grouped_folder, ids):
    model = load_grouped(str(grouped_folder), group_policy="words")[0]
    model(ids, labels=ids, prompt_length=ids.shape[1], group_policy="words").loss.backward()
    grouper = model.model.grouper
    for parameter in (grouper.adapter.contract.weight, *grouper.policies.words.front.parameters()):
        assert parameter.grad.abs().sum() > 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("policy", ["relevance", "words"])
def test_half_precision(model, ids, dtype, policy):
    logits = copy.deepcopy(model).to(dtype)(ids, prompt_length=ids.shape[1], group_ratio=8, group_policy=policy).logits
    assert logits.dtype == dtype
    assert logits.isfinite().all()
