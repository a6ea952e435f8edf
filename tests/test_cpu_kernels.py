"""The faster products give what `nn.Linear` gives. The tests turn them on whatever the processor."""

import copy

import pytest
import torch
from samples import tiny_walsh
from torch import nn

from longreach.common import cpu_kernels


@pytest.fixture(autouse=True)
def blocks_used(monkeypatch):
    monkeypatch.setattr(cpu_kernels, "IS_MKL_ON_AMD", True)
    monkeypatch.setattr(cpu_kernels, "MIN_WEIGHT_COUNT", 0)
    monkeypatch.setattr(cpu_kernels, "MIN_HIDDEN_SIZE", 0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 6)
    calls, in_blocks = [], cpu_kernels._blocked_linear
    monkeypatch.setattr(
        cpu_kernels,
        "_blocked_linear",
        lambda input, blocks, bias: calls.append(blocks) or in_blocks(input, blocks, bias),
    )
    return calls


@pytest.mark.parametrize("outputs", [1, 7, 12, 64])
@pytest.mark.parametrize("rows", [(), (1, 1), (3, 5), (2, 0), (40,)], ids=str)
@pytest.mark.parametrize("bias", [False, True])
def test_awkward_sizes(outputs, rows, bias):
    torch.manual_seed(0)
    layer, states = nn.Linear(9, outputs, bias=bias), torch.randn(*rows, 18)[..., ::2]
    product = cpu_kernels.linear(states, layer.weight, layer.bias)
    torch.testing.assert_close(product, layer(states))
    assert product.is_contiguous()


@pytest.mark.parametrize("rows", [3, 37])
def test_gradients(rows):
    torch.manual_seed(0)
    layer, states = nn.Linear(9, 14), torch.randn(2, rows, 9, requires_grad=True)
    products = cpu_kernels.linear(states, layer.weight, layer.bias), layer(states)
    inputs = states, layer.weight, layer.bias
    torch.testing.assert_close(*(torch.autograd.grad(each.relu_().sin().sum(), inputs) for each in products))


def test_grouped_decoding_gives_the_stock_logits(model, stock, blocks_used):
    ids = torch.arange(3, 43).view(2, 20)
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    ours, theirs = (each.generate(ids, **options).logits for each in (model, stock))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    assert len(blocks_used) == 3 * (2 * 7 + 1) + 1  # each matrix in each step, and for the prompt only the head


@pytest.mark.parametrize("family", ["grouped", "walsh"])
@pytest.mark.parametrize("part", ["layer", "backbone"])
@torch.no_grad()
def test_a_compiled_part_stays_one_graph(model, family, part, blocks_used):
    torch.compiler.reset()
    model, ids = tiny_walsh() if family == "walsh" else copy.deepcopy(model), torch.tensor([[5, 6]])
    expected, before = model(ids, use_cache=False).logits, len(blocks_used)
    for module in model.model.layers if part == "layer" else [model.model]:
        module.compile(fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(model(ids, use_cache=False).logits, expected)
    assert all(blocks.data_ptr() == model.lm_head.weight.data_ptr() for blocks in blocks_used[before:])


def test_hooks_still_run(blocks_used, monkeypatch):
    model, ids = tiny_walsh(), torch.tensor([[5, 6]])
    model.model.layers[0].up_proj.register_forward_hook(lambda module, inputs, output: 2 * output)
    logits = model(ids).logits
    assert blocks_used
    monkeypatch.setattr(cpu_kernels, "IS_MKL_ON_AMD", False)
    torch.testing.assert_close(logits, model(ids).logits)
