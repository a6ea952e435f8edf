"""Small operations on token sequences."""

import torch
from torch import Tensor


def shift_right(values: Tensor, steps: int = 1) -> Tensor:
    """Return `values` moved `steps` indices to the right, with zeros at the start."""
    return torch.cat([values.new_zeros(steps), values])[: len(values)]


def shift_left(values: Tensor, steps: int = 1) -> Tensor:
    """Return `values` moved `steps` indices to the left, with zeros at the end."""
    return torch.cat([values, values.new_zeros(steps)])[steps:]


def get_span_indices(start_mask: Tensor) -> Tensor:
    """Return the index of each token's span. `start_mask` marks the tokens that start one, and includes the first."""
    return start_mask.cumsum(0) - 1


def sum_by_span(values: Tensor, start_mask: Tensor) -> Tensor:
    sums = values.new_zeros(int(start_mask.sum()), *values.shape[1:])
    return sums.index_add(0, get_span_indices(start_mask), values)


def get_common_prefix_length(first: Tensor, second: Tensor) -> int:
    """Return the number of leading entries along dimension 0 that are equal in both tensors."""
    max_length = min(len(first), len(second))
    mismatch_mask = (first[:max_length] != second[:max_length]).unsqueeze(-1).flatten(1).any(1)
    return int((mismatch_mask.cumsum(0) == 0).sum())


def compute_position_ids(attention_mask: Tensor) -> Tensor:
    """Return position IDs [B, S] that do not count padding."""
    return (attention_mask.long().cumsum(1) - 1).clamp(min=0)
