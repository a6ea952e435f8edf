"""What a wired start does before any training."""

from types import SimpleNamespace

import pytest
import torch

from longreach.train.walsh.run import _new_model, _wire


def wired(architecture, tokenizer):
    torch.manual_seed(0)
    sizes = {"width": 256, "layers": 4, "heads": 4, "max_positions": 16384}
    recipe = SimpleNamespace(architecture=architecture, position_gain=0.3333, **sizes)
    model = _new_model(recipe, tokenizer)
    _wire(model, recipe)
    model.config._attn_implementation = "eager"
    return model.eval()


@pytest.mark.parametrize(
    ("architecture", "least"), [("walsh", 0.8), ("rope", 0.7), ("rope-skips", 0.7), ("alibi", 0.2)]
)
def test_the_last_head_finds_what_followed_last_time(small_tokenizer, architecture, least):
    model = wired(architecture, small_tokenizer)
    ids = torch.randperm(len(small_tokenizer))[:50].repeat(2)[None]
    found = model(ids, output_attentions=True).attentions[-1][0, -1].diagonal(-49)[5:]
    assert found.mean() > least  # even attention gives 0.013


def test_walsh_looks_back_one_token_across_every_carry(small_tokenizer):
    positions = torch.tensor([[2**power + step for step in range(-4, 4)] for power in range(2, 14)])
    ids = torch.randint(len(small_tokenizer), positions.shape, generator=torch.Generator().manual_seed(0))
    for layer in wired("walsh", small_tokenizer)(ids, position_ids=positions, output_attentions=True).attentions:
        assert layer[:, 0].diagonal(-1, 1, 2).min() > 0.8


def test_walsh_tells_keys_apart_by_more_than_their_last_token(small_tokenizer):
    ids = torch.randperm(300, generator=torch.Generator().manual_seed(0))[:120]
    ids[[20, 50, 80, 119]] = 350
    ids[117:119] = ids[48:50]
    attention = wired("walsh", small_tokenizer)(ids[None], output_attentions=True).attentions[-1][0, -1, -1]
    assert attention[51] > 0.8
