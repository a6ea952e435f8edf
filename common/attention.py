"""Causal attention that follows a plan of tensors: sparse for blocks of queries, and otherwise dense with a key bias.

`compute_attention` is differentiable, and `compute_reference_attention` is its naive specification. Positions are cache
indices, so they include left padding.

B batch size, T queries, S keys, H query heads, K key heads, E head dimension, C query blocks, L keys per block.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from .cpu_kernels import compute_bfloat16_attention

BLOCK_SIZE = 128


@dataclass(frozen=True)
class SparseBlocks:
    """The keys of each block of `BLOCK_SIZE` consecutive queries. Blocks cover the first `query_count` queries."""

    query_count: int
    query_offsets: Tensor  # [B]: the first query's index within the first block
    key_indices: Tensor  # [B, C, L]
    key_bias: Tensor  # [B, C, L]
    query_mask: Tensor  # [B, T]: the queries that attend sparsely
    use_bfloat16: bool = False


@dataclass(frozen=True)
class AttentionPlan:
    """How the queries of one forward pass attend in one layer. Layers that attend identically share an instance."""

    query_indices: Tensor  # [T], consecutive
    key_bias: Tensor  # [B, *]: added to dense scores, and -inf for padding. Its last column applies to all later keys.
    dense_query_count: int  # the last queries, which attend densely in at least one sequence
    sliding_window: int | None = None
    blocks: SparseBlocks | None = None
    is_unbiased_prefill: bool = False  # if the queries start at index 0, and the causal mask is the only one
    _cached_tensors: dict[Any, Tensor] = field(default_factory=dict)

    def get_key_offset(self, key_count: int) -> Tensor:
        """Return the position of the first key. It is positive if a sliding-window cache has dropped earlier keys."""
        return (self.query_indices[-1] + 1 - key_count).clamp(min=0)

    def mask_keys(self, bias: Tensor, query_indices: Tensor, key_indices: Tensor) -> Tensor:
        distances = query_indices[..., None] - key_indices
        is_visible = distances >= 0
        if self.sliding_window is not None:
            is_visible &= distances < self.sliding_window
        return torch.where(is_visible, bias, -torch.inf)

    def build_dense_mask(self, key_count: int, query_count: int) -> Tensor:
        """Return the mask [B, query_count, S] of the last queries."""
        key_indices = torch.arange(key_count, device=self.key_bias.device) + self.get_key_offset(key_count)
        bias = self.key_bias[:, None, key_indices.clamp(max=self.key_bias.shape[1] - 1)]
        return self.mask_keys(bias, self.query_indices[-query_count:], key_indices)

    def memoize(self, key: Any, build: Callable[[], Tensor]) -> Tensor:
        if torch.compiler.is_compiling():
            return build()
        if key not in self._cached_tensors:
            self._cached_tensors[key] = build()
        return self._cached_tensors[key]


AttentionKernel = Callable[..., Tensor]


def compute_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    plan: AttentionPlan,
    scale: float,
    kernels: tuple[AttentionKernel, AttentionKernel] | None = None,
    **options: Any,
) -> Tensor:
    """Map `query` [B, T, H, E] and `key`, `value` [B, K, S, E] to [B, T, H, E].

    `kernels` replaces the sparse and the dense kernel, and `options` are passed to both.
    """
    attend_sparse, attend_dense = kernels or (_attend_sparse, _attend_dense)
    blocks, dense_start = plan.blocks, query.shape[1] - plan.dense_query_count
    if plan.is_unbiased_prefill:
        states = query.transpose(1, 2), key[:, :, : query.shape[1]], value[:, :, : query.shape[1]]
        causal = {"dropout_p": options.get("dropout", 0.0), "is_causal": True, "scale": scale, "enable_gqa": True}
        return nn.functional.scaled_dot_product_attention(*states, **causal).transpose(1, 2)
    if blocks is None:
        return attend_dense(query, key, value, plan, scale, **options)
    sparse_output = attend_sparse(query[:, : blocks.query_count], key, value, plan, scale, **options)
    if not plan.dense_query_count:
        return sparse_output
    dense_output = attend_dense(query[:, dense_start:], key, value, plan, scale, **options)
    overlap = blocks.query_count - dense_start
    is_sparse = blocks.query_mask[:, dense_start : blocks.query_count, None, None].to(query.device)
    mixed_output = torch.where(is_sparse, sparse_output[:, dense_start:], dense_output[:, :overlap])
    return torch.cat([sparse_output[:, :dense_start], mixed_output, dense_output[:, overlap:]], 1)


def _prepare_mask(mask: Tensor, query: Tensor, group_size: int) -> Tensor:
    """Map [N, T, S] to [N, 1, group_size * T, S]. It is finite, so that a padding query does not produce NaN."""
    mask = mask.to(query.device, query.dtype).clamp(min=torch.finfo(query.dtype).min / 2)[:, None]
    return mask if mask.shape[2] == 1 else mask.repeat(1, 1, group_size, 1)


def build_key_bias(attention_mask: Tensor) -> Tensor:
    """Return `AttentionPlan.key_bias` for `attention_mask` [B, S], with one more column for generated tokens."""
    return nn.functional.pad(torch.where(attention_mask.bool(), 0.0, -torch.inf).float(), (0, 1))


def _attend_grouped(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float, dropout: float, use_bfloat16: bool = False
) -> Tensor:
    """The query heads that share a key head become extra rows, so keys are neither copied nor read twice."""
    batch_size, query_count, _, head_dim = query.shape
    rows = query.transpose(1, 2).reshape(batch_size, key.shape[1], -1, head_dim)
    if use_bfloat16:
        output = compute_bfloat16_attention(rows, key, value, mask, scale).to(query.dtype)
    else:
        output = nn.functional.scaled_dot_product_attention(rows, key, value, mask, dropout, scale=scale)
    return output.reshape(batch_size, -1, query_count, head_dim).transpose(1, 2)


def _attend_dense(
    query: Tensor, key: Tensor, value: Tensor, plan: AttentionPlan, scale: float, dropout: float = 0.0
) -> Tensor:
    key_count, group_size = key.shape[2], query.shape[2] // key.shape[1]
    mask = plan.memoize(
        ("dense", key_count, query.device),
        lambda: _prepare_mask(plan.build_dense_mask(key_count, query.shape[1]), query, group_size),
    )
    return _attend_grouped(query, key, value, mask, scale, dropout)


def _attend_sparse(
    query: Tensor, key: Tensor, value: Tensor, plan: AttentionPlan, scale: float, dropout: float = 0.0
) -> Tensor:
    blocks, device = plan.blocks, query.device
    assert blocks is not None
    (batch_size, block_count, _), (_, query_count, head_count, head_dim) = blocks.key_indices.shape, query.shape
    key_count, offsets = key.shape[2], blocks.query_offsets[:, None]
    slots = torch.arange(block_count * BLOCK_SIZE, device=offsets.device)

    def build_mask() -> Tensor:
        query_indices = (plan.query_indices[0] + slots - offsets).view(batch_size, block_count, -1)
        mask = plan.mask_keys(blocks.key_bias[:, :, None], query_indices, blocks.key_indices[:, :, None])
        return _prepare_mask(mask.flatten(0, 1), query, head_count // key.shape[1])

    mask = plan.memoize(("sparse", device), build_mask)
    key_indices = (blocks.key_indices - plan.get_key_offset(key_count)).clamp(0, key_count - 1).to(device)
    block_key, block_value = (_gather_keys(states, key_indices) for states in (key, value))
    is_aligned = query_count == block_count * BLOCK_SIZE
    batch_indices = torch.arange(batch_size, device=device)[:, None]
    if not is_aligned:
        query = query[batch_indices, (slots - offsets).clamp(0, query_count - 1).to(device)]
    block_query = query.reshape(-1, BLOCK_SIZE, head_count, head_dim)
    output = _attend_grouped(block_query, block_key, block_value, mask, scale, dropout, blocks.use_bfloat16)
    output = output.reshape(batch_size, -1, head_count, head_dim)
    return output if is_aligned else output[batch_indices, (slots[:query_count] + offsets).to(device)]


def _gather_keys(states: Tensor, key_indices: Tensor) -> Tensor:
    """Map `states` [B, K, S, E] and `key_indices` [B, C, L] to [B * C, K, L, E]."""
    batch_size, head_count, key_count, head_dim = states.shape
    batch_indices = torch.arange(batch_size, device=states.device)[:, None, None, None]
    head_indices = torch.arange(head_count, device=states.device)[:, None]
    if states.requires_grad or torch.compiler.is_compiling():
        return states[batch_indices, head_indices, key_indices[:, :, None]].flatten(0, 1)
    # Selecting rows of a matrix is several times faster. The view spans the spare positions of a preallocated cache.
    if states.stride(3) != 1 or any(stride % head_dim for stride in states.stride()[:3]):
        states = states.contiguous()
    batch_step, head_step, key_step = (stride // head_dim for stride in states.stride()[:3])
    row_count = (batch_size - 1) * batch_step + (head_count - 1) * head_step + (key_count - 1) * key_step + 1
    row_indices = batch_indices * batch_step + head_indices * head_step + key_indices[:, :, None] * key_step
    rows = states.as_strided((row_count, head_dim), (head_dim, 1)).index_select(0, row_indices.flatten())
    return rows.view(-1, head_count, key_indices.shape[2], head_dim)


def compute_reference_attention(
    query: Tensor, key: Tensor, value: Tensor, plan: AttentionPlan, scale: float, dropout: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Return the output of `compute_attention`, and the attention weights [B, H, T, S], from a full score matrix."""
    query_count, key_count, blocks = query.shape[1], key.shape[2], plan.blocks
    mask = plan.build_dense_mask(key_count, query_count)
    if blocks is not None:
        key_indices = torch.arange(key_count, device=mask.device) + plan.get_key_offset(key_count)
        block_bias = ((blocks.key_indices[..., None] == key_indices) * blocks.key_bias.exp()[..., None]).sum(2).log()
        block_indices = (torch.arange(query_count, device=mask.device) + blocks.query_offsets[:, None]) // BLOCK_SIZE
        bias = block_bias.take_along_dim(block_indices.clamp(max=block_bias.shape[1] - 1)[..., None], 1)
        mask = torch.where(blocks.query_mask[..., None], plan.mask_keys(bias, plan.query_indices, key_indices), mask)
    key, value = (states.repeat_interleave(query.shape[2] // key.shape[1], 1) for states in (key, value))
    scores = query.transpose(1, 2) @ key.mT * scale + _prepare_mask(mask, query, 1)
    weights = nn.functional.dropout(scores.softmax(-1, dtype=torch.float32).to(query.dtype), dropout)
    return (weights @ value).transpose(1, 2), weights
