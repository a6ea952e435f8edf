"""Turns a batch of grouped prompts into the tensors that one forward pass needs.

Building a plan is Python, and happens before the pass. The pass itself does not branch on tensor values, so it can be
compiled, captured in a CUDA graph, and differentiated.

B batch size, T tokens in the pass, S cache positions, D hidden size.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ..common.attention import AttentionPlan, build_key_bias, compute_attention, compute_reference_attention
from ..common.compat import is_forward_replaced
from ..common.cpu_kernels import HAS_BFLOAT16, MIN_HIDDEN_SIZE, Precision
from ..common.fused_ops import FusedOps
from .fused_layers import FusedLayer, build_fused_layer
from .plan import GroupedPrompt
from .sparse_attention import DENSE_PREFIX_LENGTH, NUM_SINK_TOKENS, build_sparse_blocks

# The focus is added to scores in the layers from this fraction of the depth on.
FIRST_FOCUSED_LAYER_FRACTION = 1 / 3


@dataclass(frozen=True)
class ExecutionPlan:
    """The `execution_plan` argument of `forward`."""

    attention: tuple[AttentionPlan, ...]  # by layer
    ops: FusedOps
    fused_layers: list[FusedLayer] | None = None  # if they run in place of the backbone's modules
    key_count: int = 0  # the number of cache positions that fused layers attend over
    lora_mask: Tensor | None = None  # [B, 1, 1]
    merged_states: Tensor | None = None  # [B, T, D]
    merged_mask: Tensor | None = None  # [B, T, 1]: where `merged_states` replace the output of the first layers
    output_attentions: bool = False
    # For a chunk whose output is not needed: the last position of the prompt, on which dynamic RoPE depends.
    final_position_ids: Tensor | None = None
    layer_count: int | None = None  # to return the unnormalized output of only this many layers

    def attend(
        self, layer_idx: int, query: Tensor, key: Tensor, value: Tensor, scale: float, dropout: float
    ) -> tuple[Tensor, Tensor | None]:
        """The attention function of the backbone's modules, in the tensor layout of transformers."""
        arguments = query.transpose(1, 2).to(value.dtype), key.to(value.dtype), value, self.attention[layer_idx], scale
        if self.output_attentions:
            return compute_reference_attention(*arguments, dropout)
        is_on_plan_device = query.device == self.attention[layer_idx].key_bias.device
        if torch.compiler.is_compiling() or torch.is_grad_enabled() or dropout or not is_on_plan_device:
            return compute_attention(*arguments, dropout=dropout), None
        return self.ops.attend(*arguments), None

    def insert_merged_states(self, hidden_states: Tensor) -> Tensor:
        if self.merged_states is None or self.merged_mask is None:
            return hidden_states
        return torch.where(
            self.merged_mask.to(hidden_states.device), self.merged_states.to(hidden_states), hidden_states
        )


def _map_attention(plan: ExecutionPlan, transform: Callable[[AttentionPlan], AttentionPlan]) -> ExecutionPlan:
    """Layers that shared an attention plan, and so its masks, share the result."""
    results = {key: transform(layer) for key, layer in {id(layer): layer for layer in plan.attention}.items()}
    return replace(plan, attention=tuple(results[id(layer)] for layer in plan.attention))


class ExecutionPlanner:
    """Builds the plans of one call.

    Args:
        attention_mask: [B, S], for the prompts and any tokens after them.
        ops: the operations to run. With `can_fuse`, they also replace the backbone's modules.
        sparse_prefix_lengths: how many of each sequence's first positions attend sparsely.
        focus_bias: [B, *], added to the dense attention scores of the first keys.
        merged_states: for each merged sequence, the states of its first positions.
    """

    def __init__(
        self,
        backbone: Any,
        attention_mask: Tensor,
        ops: FusedOps,
        can_fuse: bool,
        sparse_prefix_lengths: list[int] | None = None,
        focus_bias: Tensor | None = None,
        merged_states: list[Tensor | None] | None = None,
    ) -> None:
        self.backbone, self.attention_mask, self.ops, self.can_fuse = backbone, attention_mask, ops, can_fuse
        self.sparse_prefix_lengths = sparse_prefix_lengths or [0] * len(attention_mask)
        self.merged_states, self.lora_mask = merged_states or [], None
        if any(is_merged := [states is not None for states in self.merged_states]):
            self.lora_mask = torch.tensor(is_merged, device=attention_mask.device)[:, None, None]

        key_bias = focused_bias = build_key_bias(attention_mask)
        if focus_bias is not None:
            focused_bias = key_bias + nn.functional.pad(focus_bias, (0, key_bias.shape[1] - focus_bias.shape[1]))
        self.key_biases = key_bias, focused_bias
        windows = backbone.config.get_sliding_windows()
        first_focused = len(windows) if focus_bias is None else round(FIRST_FOCUSED_LAYER_FRACTION * len(windows))
        self.layer_variants = [(window, index >= first_focused) for index, window in enumerate(windows)]

    @staticmethod
    def from_grouped_prompt(
        backbone: Any, grouped: GroupedPrompt, attention_mask: Tensor, ops: FusedOps, can_fuse: bool
    ) -> "ExecutionPlanner":
        """`attention_mask` may have several consecutive sequences per prompt, as in beam search."""
        repeats = len(attention_mask) // len(grouped.ids)
        return ExecutionPlanner(
            backbone,
            attention_mask,
            ops,
            can_fuse,
            [length for length in grouped.sparse_prefix_lengths for _ in range(repeats)],
            None if grouped.focus_bias is None else grouped.focus_bias.repeat_interleave(repeats, 0),
            [states for states in grouped.merged_states for _ in range(repeats)],
        )

    @cached_property
    def paddings(self) -> list[int]:
        return self.attention_mask.int().argmax(1).tolist()

    @cached_property
    def sparse_stops(self) -> list[int]:
        """The cache index of each sequence's first dense query."""
        return [padding + length for padding, length in zip(self.paddings, self.sparse_prefix_lengths, strict=True)]

    @cached_property
    def dense_starts(self) -> list[int]:
        """Where each sequence needs the dense kernel. For the first positions, the sparse kernel is exact."""
        length, token_counts = self.attention_mask.shape[1], self.attention_mask.sum(1).tolist()
        return [
            stop + DENSE_PREFIX_LENGTH if stop == padding and token_count == length - padding else stop
            for padding, stop, token_count in zip(self.paddings, self.sparse_stops, token_counts, strict=True)
        ]

    @cached_property
    def fused_layers(self) -> list[FusedLayer] | None:
        if not self.can_fuse:
            return None
        return [build_fused_layer(self.backbone, index, self.lora_mask) for index in range(len(self.layer_variants))]

    @cached_property
    def _can_use_low_precision(self) -> bool:
        is_large = self.backbone.config.hidden_size >= MIN_HIDDEN_SIZE
        if not (is_large and self.attention_mask.is_cpu) or torch.is_grad_enabled():
            return False
        return self.can_fuse or not any(map(is_forward_replaced, self.backbone.layers.modules()))

    def build_decode_plan(
        self, cache_indices: Tensor, key_count: int = 0, ops: FusedOps | None = None, **options: Any
    ) -> ExecutionPlan:
        """Return the plan for tokens after the prompt. It runs no tensor operation."""
        plans = {
            variant: AttentionPlan(cache_indices, self.key_biases[variant[1]], len(cache_indices), variant[0])
            for variant in set(self.layer_variants)
        }
        attention = tuple(plans[variant] for variant in self.layer_variants)
        return ExecutionPlan(attention, ops or self.ops, self.fused_layers, key_count, self.lora_mask, **options)

    def build_prefill_plan(self, start: int, stop: int, **options: Any) -> ExecutionPlan:
        """Return the plan for the tokens at cache indices `start` to `stop`. `options` are its further fields."""
        cache_indices = torch.arange(start, stop, device=self.attention_mask.device)
        plan = self.build_decode_plan(cache_indices, stop, **options, **self._slice_merged_states(start, stop))
        stops = zip(self.sparse_stops, self.sparse_prefix_lengths, strict=True)
        sparse_stop = min(max((index for index, length in stops if length), default=0), stop)
        # Without padding and the focus, the first positions need no mask.
        has_no_bias = self.key_biases[1] is self.key_biases[0] or stop <= min(self.sparse_stops)
        is_dense = sparse_stop <= start or stop <= DENSE_PREFIX_LENGTH
        if start == 0 and has_no_bias and is_dense and self.attention_mask[:, :stop].all():
            plan = _map_attention(plan, lambda layer: replace(layer, is_unbiased_prefill=not layer.sliding_window))
        if sparse_stop <= start:
            return plan

        query_mask = torch.stack([cache_indices < min(index, sparse_stop) for index in self.dense_starts])
        use_bfloat16 = self._can_use_low_precision and HAS_BFLOAT16
        blocks = {
            window: build_sparse_blocks(start, sparse_stop, self.paddings, query_mask, window, use_bfloat16)
            for window in {window for window, _ in self.layer_variants}
        }
        dense_count = stop - min(max(min(self.dense_starts), start), sparse_stop)
        plan = _map_attention(
            plan, lambda layer: replace(layer, dense_query_count=dense_count, blocks=blocks[layer.sliding_window])
        )
        if not self._can_use_low_precision:
            return plan
        # Sink tokens have very large activations, so they stay in full precision, as dense queries do.
        positions = cache_indices - cache_indices.new_tensor(self.paddings)[:, None]
        is_int8 = (positions >= NUM_SINK_TOKENS) & (
            positions < positions.new_tensor(self.sparse_prefix_lengths)[:, None]
        )
        int8_rows, full_rows = (mask.flatten().nonzero()[:, 0] for mask in (is_int8, ~is_int8 & (positions >= 0)))
        row_indices = None if is_int8.all() else (int8_rows, full_rows)
        return replace(plan, ops=self.ops.with_precision(Precision.INT8, row_indices))

    def _slice_merged_states(self, start: int, stop: int) -> dict[str, Any]:
        segments = [
            (index, states[max(start - padding, 0) : max(stop - padding, 0)], max(padding - start, 0))
            for index, (states, padding) in enumerate(zip(self.merged_states, self.paddings, strict=False))
            if states is not None
        ]
        if not any(len(states) for _, states, _ in segments):
            return {}
        merged_states = segments[0][1].new_zeros(
            len(self.merged_states), stop - start, self.backbone.config.hidden_size
        )
        merged_mask = torch.zeros_like(merged_states[..., :1], dtype=torch.bool)
        for index, states, offset in segments:
            merged_states[index, offset : offset + len(states)] = states
            merged_mask[index, offset : offset + len(states)] = True
        return {"merged_states": merged_states, "merged_mask": merged_mask}
