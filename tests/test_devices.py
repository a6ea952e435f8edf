"""What a GPU needs: tensors made on the model's device, and flash kernels that agree with sdpa."""

import copy

import pytest
import torch
from samples import EXCERPT, QUESTION, STORY, chat, tiny_lcm, tiny_walsh, write_stock_folder
from transformers import utils

from longreach.configuration_lcm import CHOICES
from longreach.convert.grouped import load_grouped
from longreach.store.devices import fast_dtype, pick_device


def elsewhere():
    """Stands for a CPU beside a model on a GPU: a tensor that is made without naming a device cannot be used."""
    return torch.device("meta")


@pytest.mark.parametrize("asked", [QUESTION, "Summarise this."])
@pytest.mark.parametrize("settings", [{}, {"group_ratio": 4}, {"group_ratio": 4, "group_policy": "words"}], ids=str)
def test_grouping_stays_on_the_models_device(model, tokenizer, asked, settings):
    ids = chat(tokenizer, f"{STORY}\n\n{asked}")
    options = settings | {"prompt_length": torch.tensor(ids.shape[1] - 1), "labels": ids}
    expected = model(ids, **options).loss
    with elsewhere():
        loss = model(ids, **options).loss
    assert torch.equal(loss, expected)


@pytest.mark.parametrize("positions", [None, torch.tensor([[3, 4, 90, 0, 1, 2]])])
def test_walsh_stays_on_its_device(positions):
    model, ids = tiny_walsh(position_rows=list(range(9, 17))), torch.arange(6)[None]
    with elsewhere():
        logits = model(ids, position_ids=positions).logits
    assert torch.equal(logits, model(ids, position_ids=positions).logits)


@pytest.mark.parametrize("predictor", list(filter(None, CHOICES["predictor_type"])))
def test_a_concept_model_stays_on_its_device(predictor):
    model, sentences, mask = tiny_lcm(predictor), ["It rained.", "We left.", "So did he."], torch.ones(1, 3)
    expected = model.generate(EXCERPT[:200], 2, stop=False)
    with elsewhere():
        assert model.generate(EXCERPT[:200], 2, stop=False) == expected
        assert model.loss(model.encode(sentences)[None], mask, [sentences]).isfinite()


@pytest.mark.needs_hardware
@pytest.mark.parametrize("family", ["grouped", "walsh"])
@pytest.mark.parametrize("backend", ["eager", "flash_attention_2", "flash_attention_4"])
def test_an_attention_back_end_gives_sdpas_logits(family, backend, tmp_path):
    """On the accelerator, if there is one, with padding, and for Walsh with skips."""
    if "flash" in backend and not getattr(utils, f"is_flash_attn_{backend[-1]}_available")():
        pytest.skip(f"{backend} needs a GPU and its package")
    device = pick_device(None)
    if family == "walsh":
        model, ids = tiny_walsh(hidden_size=128, num_attention_heads=2), torch.arange(40).repeat(2, 1)
        options = {"position_ids": (3 * ids).to(device)}
    else:
        model, tokenizer = load_grouped(str(write_stock_folder(tmp_path, "qwen3", head_dim=64)))
        ids = chat(tokenizer, f"{STORY}\n\n{QUESTION}").repeat(2, 1)
        options = {"prompt_length": ids.shape[1], "group_ratio": 4}
    mask = torch.ones_like(ids)
    mask[0, :5] = 0

    @torch.no_grad()
    def logits(name, dtype):
        twin = copy.deepcopy(model).to(device, dtype)
        twin.set_attn_implementation(name)
        assert twin.config._attn_implementation == name
        return twin(ids.to(device), mask.to(device), **options).logits[:, -20:].float()

    # Half precision rounds each kernel differently, so sdpa's own distance from float32 sets the bar.
    exact, dtype = logits("sdpa", torch.float32), fast_dtype(device)
    own_error, sdpa_error = ((logits(name, dtype) - exact).abs().mean() for name in (backend, "sdpa"))
    assert own_error <= 2 * sdpa_error + 1e-4
