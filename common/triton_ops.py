"""Triton kernels for `FusedOps` on a CUDA device. They are for inference: no gradient flows through them.

B batch size, T tokens, H query heads, K key heads, E head dimension.
"""

# Triton interprets the annotations of a kernel, so only compile-time constants have them.
# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .attention import BLOCK_SIZE, AttentionPlan, compute_attention
from .fused_ops import FusedLinear, FusedOps, RMSNormWeights, RotaryInputs

try:  # outside `try`, transformers would require triton on every machine that loads the model
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("the CUDA kernels require triton") from error

LINEAR_BLOCK_ROWS = 4
# Dense attention splits the keys until about this many programs run, which is two per multiprocessor of an H100.
TARGET_PROGRAM_COUNT, MAX_KEY_SPLITS = 264, 64


@triton.jit
def _apply_activation(values, ACTIVATION: tl.constexpr):
    if ACTIVATION == "silu":
        values = values * tl.sigmoid(values)
    elif ACTIVATION == "gelu":
        values = 0.5 * values * (1 + tl.erf(values * 0.7071067811865476))
    elif ACTIVATION == "relu":
        values = tl.maximum(values, 0.0)
    return values


@triton.jit
def _activation_kernel(inputs, multiplier, output, count, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    values = _apply_activation(tl.load(inputs + offsets, offsets < count).to(tl.float32), ACTIVATION)
    values *= tl.load(multiplier + offsets, offsets < count).to(tl.float32)
    tl.store(output + offsets, values, offsets < count)


@triton.jit
def _linear_kernel(
    inputs, output, weight, weight_1, weight_2, bias, bias_1, bias_2, norm_weight, residual,
    first_count, second_count, in_features, epsilon, residual_scale,
    ACTIVATION: tl.constexpr, IS_GATED: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    """One input row times up to three weights, whose outputs are concatenated or, with `IS_GATED`, multiplied."""
    start = tl.program_id(0) * BLOCK_ROWS
    output_indices = start + tl.arange(0, BLOCK_ROWS)
    rows = output_indices
    if start >= first_count + second_count:
        weight, rows = weight_2, rows - first_count - second_count
        if bias is not None:
            bias = bias_2
    elif start >= first_count:
        weight, rows = weight_1, rows - first_count
        if bias is not None:
            bias = bias_1

    sums = tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], tl.float32)
    gated_sums = tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], tl.float32)
    squares = tl.zeros([BLOCK_COLUMNS], tl.float32)
    for first_column in range(0, in_features, BLOCK_COLUMNS):
        columns = first_column + tl.arange(0, BLOCK_COLUMNS)
        in_range = columns < in_features
        offsets = rows[:, None].to(tl.int64) * in_features + columns[None, :]
        values = tl.load(inputs + columns, in_range, 0.0).to(tl.float32)
        if norm_weight is not None:
            squares += values * values
            values *= tl.load(norm_weight + columns, in_range, 0.0).to(tl.float32)
        sums += tl.load(weight + offsets, in_range[None, :], 0.0).to(tl.float32) * values[None, :]
        if IS_GATED:
            gated_sums += tl.load(weight_1 + offsets, in_range[None, :], 0.0).to(tl.float32) * values[None, :]

    norm_scale = 1.0
    if norm_weight is not None:
        norm_scale = tl.rsqrt(tl.sum(squares) / in_features + epsilon)
    result = tl.sum(sums, 1) * norm_scale
    if bias is not None:
        result += tl.load(bias + rows).to(tl.float32)
    result = _apply_activation(result, ACTIVATION)
    if IS_GATED:
        multiplier = tl.sum(gated_sums, 1) * norm_scale
        if bias is not None:
            multiplier += tl.load(bias_1 + rows).to(tl.float32)
        result *= multiplier
    if residual is not None:
        result += residual_scale * tl.load(residual + output_indices).to(tl.float32)
    tl.store(output + output_indices, result)


@triton.jit
def _rotate_heads(states, mask, norm_weight, epsilon, cos, signed_sin, HEAD_DIM: tl.constexpr):
    """Load the heads at the pointers `states` [heads, 1], and apply RMSNorm and RoPE."""
    channels = tl.arange(0, HEAD_DIM)[None, :]
    swapped_channels = (channels + HEAD_DIM // 2) % HEAD_DIM
    values = tl.load(states + channels, mask, 0.0).to(tl.float32)
    swapped = tl.load(states + swapped_channels, mask, 0.0).to(tl.float32)
    if norm_weight is not None:
        scale = tl.rsqrt(tl.sum(values * values, 1) / HEAD_DIM + epsilon)[:, None]
        values *= scale * tl.load(norm_weight + channels).to(tl.float32)
        swapped *= scale * tl.load(norm_weight + swapped_channels).to(tl.float32)
    if cos is not None:
        values *= tl.load(cos + channels).to(tl.float32)
        values += swapped * tl.load(signed_sin + channels).to(tl.float32)
    return values


@triton.jit(do_not_specialize=["token_count", "capacity", "batch_size"], do_not_specialize_on_alignment=["indices"])
def _rotate_and_cache_kernel(
    query, key, value, buffer, indices, cos, signed_sin, query_norm, key_norm, epsilon,
    token_count, capacity, batch_size,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_HEADS: tl.constexpr,
):  # fmt: skip
    """One token per program. The query is overwritten."""
    row = tl.program_id(0).to(tl.int64)
    heads, channels = tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, HEAD_DIM)[None, :]
    if cos is not None:
        cos, signed_sin = cos + row * HEAD_DIM, signed_sin + row * HEAD_DIM
    query_heads, key_offsets = query + (row * HEADS + heads) * HEAD_DIM, (row * KEY_HEADS + heads) * HEAD_DIM
    rotated_query = _rotate_heads(query_heads, heads < HEADS, query_norm, epsilon, cos, signed_sin, HEAD_DIM)
    rotated_key = _rotate_heads(key + key_offsets, heads < KEY_HEADS, key_norm, epsilon, cos, signed_sin, HEAD_DIM)
    values = tl.load(value + key_offsets + channels, heads < KEY_HEADS)
    cache_index = tl.load(indices + row % token_count)
    cache_rows = (row // token_count * KEY_HEADS + heads) * capacity + cache_index
    value_rows = cache_rows + batch_size.to(tl.int64) * KEY_HEADS * capacity
    tl.debug_barrier()  # every thread has read its swapped query channels
    tl.store(query_heads + channels, rotated_query, heads < HEADS)
    tl.store(buffer + cache_rows * HEAD_DIM + channels, rotated_key, heads < KEY_HEADS)
    tl.store(buffer + value_rows * HEAD_DIM + channels, values, heads < KEY_HEADS)


@triton.jit(
    do_not_specialize=["query_count", "first_query", "total_queries", "key_count", "bias_length", "block_count"],
    do_not_specialize_on_alignment=["query_indices"],
)
def _attention_kernel(
    query, key, value, output, log_sums, query_indices, key_bias, key_indices, query_offsets,
    batch_stride, head_stride, key_stride, query_count, first_query, total_queries, key_count, bias_length, block_count,
    sliding_window, scale,
    KEY_HEADS: tl.constexpr, GROUP_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr, QUERY_BLOCK: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_KEYS: tl.constexpr,
):  # fmt: skip
    """Flash attention for `BLOCK_ROWS` pairs of a query and a head that share a key head.

    With `key_indices` a query block gathers its own keys. Without, axis 2 of the grid splits all keys, and the partial
    results are written with their log-sum-exp.
    """
    batch, key_head = (tl.program_id(1) // KEY_HEADS).to(tl.int64), (tl.program_id(1) % KEY_HEADS).to(tl.int64)
    rows = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    tokens, channels = rows // GROUP_SIZE, tl.arange(0, HEAD_DIM)[None, :]
    first_index = tl.load(query_indices).to(tl.int32)
    key_offset = tl.maximum(first_index + total_queries - key_count, 0)
    if key_indices is not None:
        tokens -= tl.load(query_offsets + batch).to(tl.int32)
        block = batch * block_count + tl.program_id(0) * BLOCK_ROWS // (QUERY_BLOCK * GROUP_SIZE)
        key_bias, key_indices = key_bias + block * bias_length, key_indices + block * bias_length
        start, stop = 0, bias_length
    else:
        key_bias += batch * bias_length
        visible_count = first_index + first_query + tl.minimum(tl.max(tokens) + 1, query_count) - key_offset
        split_length = tl.cdiv(tl.cdiv(visible_count, tl.num_programs(2)), BLOCK_KEYS) * BLOCK_KEYS
        start = tl.program_id(2) * split_length
        stop = tl.minimum(start + split_length, visible_count)
    is_query = (tokens >= 0) & (tokens < query_count)
    positions = first_index + first_query + tokens
    output_rows = ((batch * query_count + tokens) * KEY_HEADS + key_head) * GROUP_SIZE + rows % GROUP_SIZE
    queries = tl.load(query + output_rows[:, None] * HEAD_DIM + channels, is_query[:, None], 0.0)
    head_offset = batch * batch_stride + key_head * head_stride
    key, value = key + head_offset, value + head_offset

    maxima = tl.full([BLOCK_ROWS], -1e30, tl.float32)
    sums = tl.zeros([BLOCK_ROWS], tl.float32)
    accumulator = tl.zeros([BLOCK_ROWS, HEAD_DIM], tl.float32)
    for first_slot in range(start, stop, BLOCK_KEYS):
        slots = first_slot + tl.arange(0, BLOCK_KEYS)
        if key_indices is not None:
            key_positions = tl.load(key_indices + slots, slots < stop, 0).to(tl.int32)
            bias = tl.load(key_bias + slots, slots < stop, -float("inf"))
        else:
            key_positions = slots + key_offset
            bias = tl.load(key_bias + tl.minimum(key_positions, bias_length - 1), slots < stop, -float("inf"))
        offsets = tl.maximum(key_positions - key_offset, 0)[:, None] * key_stride + channels
        keys = tl.load(key + offsets, (slots < stop)[:, None], 0.0)
        values = tl.load(value + offsets, (slots < stop)[:, None], 0.0)
        is_visible = key_positions[None, :] <= positions[:, None]
        if sliding_window is not None:
            is_visible &= key_positions[None, :] > positions[:, None] - sliding_window
        # Scores are in base 2, for `exp2`.
        scores = tl.dot(queries, tl.trans(keys)) * (scale * 1.44269504) + (bias * 1.44269504)[None, :]
        scores = tl.where(is_visible, scores, -float("inf"))
        new_maxima = tl.maximum(maxima, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_maxima[:, None]), tl.exp2(maxima - new_maxima)
        sums = sums * decay + tl.sum(weights, 1)
        accumulator = tl.dot(weights.to(values.dtype), values, accumulator * decay[:, None])
        maxima = new_maxima

    sums = tl.maximum(sums, 1e-30)  # a padding query has no visible key
    if key_indices is None:
        output_rows = output_rows * tl.num_programs(2) + tl.program_id(2)
        tl.store(log_sums + output_rows, maxima + tl.log2(sums), is_query)
    tl.store(output + output_rows[:, None] * HEAD_DIM + channels, accumulator / sums[:, None], is_query[:, None])


@triton.jit(do_not_specialize=["split_count"])
def _merge_splits_kernel(partial_output, log_sums, output, split_count, HEAD_DIM: tl.constexpr, BLOCK: tl.constexpr):
    row, splits, channels = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK), tl.arange(0, HEAD_DIM)
    split_rows = row * split_count + splits
    logs = tl.load(log_sums + split_rows, splits < split_count, -float("inf"))
    parts = tl.load(partial_output + split_rows[:, None] * HEAD_DIM + channels, splits[:, None] < split_count, 0.0)
    weights = tl.exp2(logs - tl.max(logs))
    tl.store(output + row * HEAD_DIM + channels, tl.sum(parts * weights[:, None], 0) / tl.sum(weights))


def _launch_attention(
    query: Tensor, key: Tensor, value: Tensor, plan: AttentionPlan, scale: float, grid: tuple[int, ...], **options: Any
) -> None:
    if key.stride() != value.stride() or key.stride(3) != 1:
        key, value = key.contiguous(), value.contiguous()
    _attention_kernel[grid](
        query.contiguous(),
        key,
        value,
        query_indices=plan.query_indices,
        batch_stride=key.stride(0),
        head_stride=key.stride(1),
        key_stride=key.stride(2),
        query_count=query.shape[1],
        total_queries=len(plan.query_indices),
        key_count=key.shape[2],
        bias_length=options["key_bias"].shape[-1],
        sliding_window=plan.sliding_window,
        scale=scale,
        KEY_HEADS=key.shape[1],
        GROUP_SIZE=query.shape[2] // key.shape[1],
        HEAD_DIM=query.shape[3],
        QUERY_BLOCK=BLOCK_SIZE,
        BLOCK_KEYS=64,
        # Three stages of a wide head exceed the shared memory of smaller GPUs.
        num_stages=3 if query.shape[3] <= 128 else 1,
        **options,
    )


def _attend_sparse(query: Tensor, key: Tensor, value: Tensor, plan: AttentionPlan, scale: float) -> Tensor:
    blocks, output = plan.blocks, query.new_empty(query.shape)
    assert blocks is not None
    block_count, block_rows = blocks.key_indices.shape[1], 64
    grid = block_count * BLOCK_SIZE // block_rows * (query.shape[2] // key.shape[1]), len(query) * key.shape[1]
    indices = {"key_bias": blocks.key_bias, "key_indices": blocks.key_indices, "query_offsets": blocks.query_offsets}
    sizes = {"first_query": 0, "block_count": block_count, "BLOCK_ROWS": block_rows}
    _launch_attention(query, key, value, plan, scale, grid, output=output, log_sums=None, **indices, **sizes)
    return output


def _attend_dense(query: Tensor, key: Tensor, value: Tensor, plan: AttentionPlan, scale: float) -> Tensor:
    row_count, head_dim = query.shape[1] * query.shape[2] // key.shape[1], query.shape[3]
    block_rows = 16 if row_count <= 256 else 64
    grid = triton.cdiv(row_count, block_rows), len(query) * key.shape[1]
    split_count = max(min(TARGET_PROGRAM_COUNT // (grid[0] * grid[1]), MAX_KEY_SPLITS, key.shape[2] // 64), 1)
    log_sums = query.new_empty(query.shape[:3].numel(), split_count, dtype=torch.float32)
    partial_output, output = log_sums.new_empty(*log_sums.shape, head_dim), query.new_empty(query.shape)
    tensors = {"output": partial_output, "log_sums": log_sums, "key_bias": plan.key_bias}
    sizes = {"first_query": len(plan.query_indices) - query.shape[1], "block_count": 0, "BLOCK_ROWS": block_rows}
    _launch_attention(
        query, key, value, plan, scale, (*grid, split_count), key_indices=None, query_offsets=None, **tensors, **sizes
    )
    _merge_splits_kernel[(len(log_sums),)](partial_output, log_sums, output, split_count, head_dim, MAX_KEY_SPLITS)
    return output


class TritonOps(FusedOps):
    def project(self, hidden_states: Tensor, linear: FusedLinear, residual: Tensor | None = None) -> Sequence[Tensor]:
        weights, biases = zip(*linear.layers, strict=True)
        sizes, in_features = [len(weight) for weight in weights], hidden_states.shape[-1]
        is_one_row = hidden_states.numel() == in_features
        has_uniform_bias = len({bias is None for bias in biases}) == 1
        if not is_one_row or not has_uniform_bias or linear.adapters or any(size % LINEAR_BLOCK_ROWS for size in sizes):
            return super().project(hidden_states, linear, residual)
        is_gated = linear.activation is not None and len(sizes) == 2
        sizes = sizes[:1] if is_gated else sizes
        output = hidden_states.new_empty(*hidden_states.shape[:-1], sum(sizes))
        _linear_kernel[(sum(sizes) // LINEAR_BLOCK_ROWS,)](
            hidden_states.contiguous(),
            output,
            *(weights * 3)[:3],
            *(biases * 3)[:3],
            linear.norm and linear.norm.weight,
            residual,
            *(sizes * 2)[:2],
            in_features,
            linear.norm.epsilon if linear.norm else 0.0,
            float(linear.residual_scale),
            linear.activation,
            is_gated,
            LINEAR_BLOCK_ROWS,
            BLOCK_COLUMNS=1024,
        )
        return output.split_with_sizes(sizes, -1)

    def activate(self, activation: str, inputs: Tensor, multiplier: Tensor | None = None) -> Tensor:
        if multiplier is None:
            return super().activate(activation, inputs)
        grid = (triton.cdiv(inputs.numel(), 2048),)
        _activation_kernel[grid](inputs, multiplier, inputs, inputs.numel(), activation, 2048)
        return inputs

    def rotate_and_cache(
        self,
        states: Sequence[Tensor],
        buffer: Tensor,
        cache_indices: Tensor,
        rotary: RotaryInputs | None = None,
        head_norms: Sequence[RMSNormWeights | None] = (None, None),
    ) -> Tensor:
        (_, batch_size, key_heads, capacity, head_dim), (query, key, value) = buffer.shape, states
        query = query.unflatten(2, (-1, head_dim))
        _rotate_and_cache_kernel[(query.shape[:2].numel(),)](
            query,
            key,
            value,
            buffer,
            cache_indices,
            *((None, None) if rotary is None else (rotary.cos.contiguous(), rotary.signed_sin.contiguous())),
            *(norm and norm.weight for norm in head_norms),
            head_norms[0].epsilon if head_norms[0] else 0.0,
            query.shape[1],
            capacity,
            batch_size,
            query.shape[2],
            key_heads,
            head_dim,
            triton.next_power_of_2(query.shape[2]),
        )
        return query

    def attend(self, query: Tensor, key: Tensor, value: Tensor, plan: AttentionPlan, scale: float) -> Tensor:
        return compute_attention(query, key, value, plan, scale, (_attend_sparse, _attend_dense))
