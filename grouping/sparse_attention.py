"""The sparse prefill pattern: which keys each block of document tokens attends to.

A block attends to the sink tokens, a local window, and evenly strided keys between them. The logarithm of the stride is
added to a strided key's score, so that distant text keeps its share of the attention. The pattern depends only on a
token's position, so a cached document serves every prompt that starts with it. A sliding-window layer takes its strided
keys from within its window.

B batch size, C query blocks, L keys per block.
"""

import math

import torch
from torch import Tensor

from ..common.attention import BLOCK_SIZE, SparseBlocks

NUM_SINK_TOKENS, NUM_STRIDED_KEYS, LOCAL_WINDOW_SIZE = 16, 240, 512
# Before this position, the strided keys would be all the keys, so attention is dense.
DENSE_PREFIX_LENGTH = NUM_SINK_TOKENS + NUM_STRIDED_KEYS + LOCAL_WINDOW_SIZE
# Shifts the strided keys from block to block, so that they cannot align with the rows of a table.
GOLDEN_RATIO = 0.618034


def select_block_keys(block_starts: Tensor, sliding_window: int | None) -> tuple[Tensor, Tensor]:
    """Map the first positions of blocks [..., 1] to their key positions and score biases [..., L]."""
    slots = torch.arange(DENSE_PREFIX_LENGTH + BLOCK_SIZE, device=block_starts.device)
    window_starts = block_starts - LOCAL_WINDOW_SIZE
    strided_length = (window_starts - NUM_SINK_TOKENS).clamp(min=NUM_STRIDED_KEYS)
    if sliding_window is not None:
        strided_length = strided_length.clamp(max=max(sliding_window - LOCAL_WINDOW_SIZE, NUM_STRIDED_KEYS))
    stride, phase = strided_length / NUM_STRIDED_KEYS, block_starts // BLOCK_SIZE * GOLDEN_RATIO % 1
    strided_keys = window_starts - strided_length + ((slots - NUM_SINK_TOKENS + phase) * stride).long()
    is_local = slots >= NUM_SINK_TOKENS + NUM_STRIDED_KEYS
    positions = torch.where(is_local, block_starts - DENSE_PREFIX_LENGTH + slots, strided_keys)
    is_leading_key = (slots < NUM_SINK_TOKENS) | (block_starts < DENSE_PREFIX_LENGTH)
    return torch.where(is_leading_key, slots, positions), torch.where(is_leading_key | is_local, 0.0, stride.log())


def build_sparse_blocks(
    start: int,
    stop: int,
    paddings: list[int],
    query_mask: Tensor,
    sliding_window: int | None,
    use_bfloat16: bool = False,
) -> SparseBlocks:
    """Return the blocks for the queries at cache indices `start` to `stop`, given each sequence's left padding."""
    offsets = [(start - padding) % BLOCK_SIZE for padding in paddings]
    block_count = math.ceil((max(offsets) + stop - start) / BLOCK_SIZE)
    # One transfer, which does not wait for the device.
    query_offsets, padding = torch.tensor([offsets, paddings], device="cpu").to(query_mask.device, non_blocking=True)
    block_starts = torch.arange(0, block_count * BLOCK_SIZE, BLOCK_SIZE, device=query_mask.device)
    block_starts = block_starts + (start - padding - query_offsets)[:, None]
    positions, bias = select_block_keys(block_starts[..., None], sliding_window)
    max_key_count = math.ceil((stop - min(paddings)) / BLOCK_SIZE) * BLOCK_SIZE
    key_indices = (positions + padding[:, None, None])[..., :max_key_count]
    key_bias = bias[..., :max_key_count].float().masked_fill(key_indices >= stop, -torch.inf)
    return SparseBlocks(
        stop - start, query_offsets, key_indices.clamp(max=stop - 1), key_bias, query_mask, use_bfloat16
    )


def estimate_attended_pairs(position_count: int, sparse_length: int) -> float:
    """Return about how many pairs of a query and a key are scored."""
    dense_prefix = min(DENSE_PREFIX_LENGTH, sparse_length)
    dense_pairs = (position_count**2 - sparse_length**2 + dense_prefix**2) / 2
    return dense_pairs + (sparse_length - dense_prefix) * (dense_prefix + BLOCK_SIZE / 2)
