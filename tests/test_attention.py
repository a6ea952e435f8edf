"""The attention function and the Triton kernels, against naive references.

Without a GPU, the kernels run under Triton's interpreter, and are also compiled for an H100.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from samples import build_naive_mask
from torch import nn

from longreach.common.attention import AttentionPlan, build_key_bias, compute_attention, compute_reference_attention
from longreach.common.fused_ops import FusedLinear, FusedOps, RMSNormWeights, RotaryInputs
from longreach.grouping.sparse_attention import build_sparse_blocks

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# start, stop, left paddings, sparse prefix lengths, sliding window
PREFILL_CASES = [
    (0, 1100, [0], [1070], None),
    (896, 1024, [0], [2000], None),
    (1000, 1230, [0, 77, 1100], [1200, 1100, 0], None),
    (900, 1100, [5], [1080], 600),
]
DECODE_CASES = [(700, 701, [0, 300], [0, 0], None), (700, 704, [3], [0], 100)]


@pytest.fixture(scope="module")
def triton_ops():
    return pytest.importorskip("longreach.common.triton_ops", exc_type=ImportError).TritonOps()


def build_case(start, stop, paddings, sparse_lengths, window, device="cpu", dtype=torch.float32, shape=(3, 1, 16)):
    """Return a query, key, value and plan, with a focus bias on every seventh key."""
    torch.manual_seed(0)
    (head_count, key_heads, head_dim), indices = shape, torch.arange(stop, device=device)
    key_bias = build_key_bias(torch.stack([indices >= padding for padding in paddings]))
    key_bias[:, :stop:7] += 1.5
    sparse_stops = [padding + length for padding, length in zip(paddings, sparse_lengths, strict=True)]
    blocks, dense_count = None, stop - start
    if any(sparse_lengths):
        query_mask = torch.stack([indices[start:] < sparse_stop for sparse_stop in sparse_stops])
        blocks = build_sparse_blocks(start, min(max(sparse_stops), stop), paddings, query_mask, window)
        dense_count = max(stop - max(min(sparse_stops), start), 0)
    query = torch.randn(len(paddings), stop - start, head_count, head_dim).to(device, dtype)
    key, value = torch.randn(2, len(paddings), key_heads, stop + 9, head_dim).to(device, dtype)[..., :stop, :]
    return query, key, value, AttentionPlan(indices[start:], key_bias, dense_count, window, blocks)


def drop_padding(output, start, paddings):
    return torch.cat([sequence[max(padding - start, 0) :] for sequence, padding in zip(output, paddings, strict=True)])


@pytest.mark.parametrize("case", PREFILL_CASES + DECODE_CASES, ids=str)
def test_outputs_and_gradients_match_a_naive_mask(case):
    start, stop, paddings, sparse_lengths, window = case
    *inputs, plan = build_case(*case, shape=(4, 2, 8))
    outputs_without_gradients = compute_attention(*inputs, plan, 0.3)
    query, key, value = inputs = [tensor.requires_grad_() for tensor in inputs]
    expected = []
    for index, (padding, sparse_length) in enumerate(zip(paddings, sparse_lengths, strict=True)):
        mask = build_naive_mask(stop - padding, min(sparse_length, stop - padding), window)[0, 0]
        mask[sparse_length:] += plan.key_bias[index, padding:stop]
        states = (
            query[index, max(padding - start, 0) :].transpose(0, 1),
            key[index, :, padding:],
            value[index, :, padding:],
        )
        output = nn.functional.scaled_dot_product_attention(
            *states, mask[max(start - padding, 0) :], scale=0.3, enable_gqa=True
        )
        expected.append(output.transpose(0, 1))
    expected, output = torch.cat(expected), drop_padding(compute_attention(*inputs, plan, 0.3), start, paddings)
    for actual in (outputs_without_gradients, compute_reference_attention(*inputs, plan, 0.3)[0]):
        assert actual.isfinite().all()
        torch.testing.assert_close(drop_padding(actual, start, paddings), expected, atol=1e-5, rtol=1e-4)
    gradients = (torch.autograd.grad(tensor.sin().sum(), inputs) for tensor in (output, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("case", PREFILL_CASES[DEVICE == "cpu" :] + DECODE_CASES, ids=str)
@pytest.mark.parametrize("shape", [(3, 1, 16)] + [(16, 8, 128), (9, 3, 64)] * (DEVICE == "cuda"), ids=str)
def test_triton_attention_matches_the_reference(triton_ops, case, shape):
    *inputs, plan = build_case(*case, DEVICE, torch.float16, shape)
    expected = compute_reference_attention(*(tensor.float() for tensor in inputs), plan, 0.2)[0]
    if window := case[4]:  # a sliding-window cache returns only the keys that a query can see
        inputs[1:] = (states[:, :, case[0] - window + 1 :] for states in inputs[1:])
    for ops in (triton_ops, FusedOps()):
        output = ops.attend(*inputs, plan, 0.2).float()
        assert output.isfinite().all()
        torch.testing.assert_close(
            *(drop_padding(each, case[0], case[2]) for each in (output, expected)), atol=2e-2, rtol=0
        )


@pytest.mark.parametrize("token_count", [1, 3])
@pytest.mark.parametrize(
    ("sizes", "activation", "has_bias", "has_norm"),
    [
        ([16, 8, 8], None, True, True),
        ([12], None, False, False),
        ([8, 8], "silu", True, True),
        ([8], "gelu", True, False),
    ],
)
@torch.no_grad()
def test_fused_projections_match_their_modules(triton_ops, token_count, sizes, activation, has_bias, has_norm):
    torch.manual_seed(0)
    layers = [nn.Linear(1100, size, has_bias, DEVICE) for size in sizes]
    norm, inputs = nn.RMSNorm(1100, 0.1, device=DEVICE), torch.randn(1, token_count, 1100, device=DEVICE)
    norm.weight.uniform_(0.5, 1.5)
    expected, residual = [layer(norm(inputs) if has_norm else inputs) for layer in layers], None
    if activation:
        expected = [getattr(nn.functional, activation)(expected[0]) * (expected[1] if len(sizes) == 2 else 1)]
    elif len(sizes) == 1:
        residual = torch.randn_like(expected[0])
        expected = [expected[0] + 1.5 * residual]
    options = {"norm": RMSNormWeights(norm.weight, 0.1) if has_norm else None, "residual_scale": 1.5}
    linear = FusedLinear.from_modules(*layers, activation=activation, **options)
    for ops in (triton_ops, FusedOps()):
        torch.testing.assert_close(list(ops.project(inputs, linear, residual)), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("has_norms_and_rope", [False, True])
def test_triton_rotation_and_cache_write_match_torch(triton_ops, has_norms_and_rope):
    torch.manual_seed(0)
    states, arguments = [torch.randn(2, 3, heads * 16, device=DEVICE) for heads in (6, 2, 2)], []
    if has_norms_and_rope:
        angles = torch.randn(2, 3, 8, device=DEVICE).repeat(1, 1, 2)
        norms = [RMSNormWeights(torch.randn(16, device=DEVICE), 0.1) for _ in range(2)]
        arguments = [RotaryInputs.from_position_embeddings(angles.cos(), angles.sin()), norms]
    results = []
    for ops in (triton_ops, FusedOps()):
        buffer, indices = torch.zeros(2, 2, 2, 11, 16, device=DEVICE), torch.arange(4, 7, device=DEVICE)
        results.append(
            (ops.rotate_and_cache([tensor.clone() for tensor in states], buffer, indices, *arguments), buffer)
        )
    torch.testing.assert_close(*results)


@pytest.mark.usefixtures("triton_ops")
def test_triton_kernels_compile_for_sm_90(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py")]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    kernels = ("attention", "merge_splits", "linear", "rotate_and_cache", "activation")
    assert {path.name for path in tmp_path.glob("*/*.cubin")} == {f"_{name}_kernel.cubin" for name in kernels}
