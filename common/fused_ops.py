"""The operations of a decoder layer for inference, fused across its modules.

A model whose modules are unmodified runs its layers through these. `FusedOps` uses torch, and its subclass in
`triton_ops.py` replaces each operation with one kernel.

B batch size, T tokens, H query heads, K key heads, S cache capacity, E head dimension.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from .attention import AttentionPlan, compute_attention
from .cpu_kernels import LinearSelector, Precision

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": nn.functional.silu,
    "gelu": nn.functional.gelu,
    "relu": nn.functional.relu,
}


@dataclass(frozen=True)
class RMSNormWeights:
    weight: Tensor
    epsilon: float

    @cached_property
    def cpu_constants(self) -> tuple[Tensor, Tensor]:
        """The weight and the root of epsilon, both times the root of the channel count."""
        return self.weight * len(self.weight) ** 0.5, self.weight.new_tensor((len(self.weight) * self.epsilon) ** 0.5)


@dataclass(frozen=True)
class FusedLinear:
    """Linear layers that share an input, with the elementwise work around them.

    Args:
        layers: the weight and bias of each layer.
        norm: applied to the input.
        activation: applied to the first layer's output. A second layer's output multiplies the result.
        residual_scale: multiplies the residual that is added to the output.
        adapters: for each layer, a function of its input whose result is added to its output.
    """

    layers: Sequence[tuple[Tensor, Tensor | None]]
    norm: RMSNormWeights | None = None
    activation: str | None = None
    residual_scale: float = 1.0
    adapters: Sequence[Callable[[Tensor], Tensor]] = ()

    @staticmethod
    def from_modules(*modules: Any, **options: Any) -> "FusedLinear":
        return FusedLinear([(module.weight, module.bias) for module in modules], **options)


@dataclass(frozen=True)
class RotaryInputs:
    cos: Tensor  # [B, T, 1, E]
    signed_sin: Tensor  # the first half is negated

    @staticmethod
    def from_position_embeddings(cos: Tensor, sin: Tensor) -> "RotaryInputs":
        first_half, second_half = sin.chunk(2, -1)
        return RotaryInputs(cos[:, :, None], torch.cat([-first_half, second_half], -1)[:, :, None])

    def apply(self, states: Tensor) -> Tensor:
        first_half, second_half = states.chunk(2, -1)
        return torch.cat([second_half, first_half], -1).mul_(self.signed_sin).addcmul_(states, self.cos)


@dataclass(frozen=True)
class FusedOps:
    selector: LinearSelector = field(default_factory=LinearSelector)

    def with_precision(self, precision: Precision, row_indices: tuple[Tensor, Tensor] | None = None) -> "FusedOps":
        return type(self)(replace(self.selector, precision=precision, row_indices=row_indices))

    def normalize(self, hidden_states: Tensor, norm: RMSNormWeights | None) -> Tensor:
        if norm is None:
            return hidden_states
        if not hidden_states.is_cpu or hidden_states.dtype != torch.float32:
            return nn.functional.rms_norm(hidden_states, norm.weight.shape, norm.weight, norm.epsilon)
        # On a CPU `rms_norm` is not fused. This has fewer operations, and fewer passes over the input.
        scaled_weight, min_length = norm.cpu_constants
        lengths = torch.linalg.vector_norm(hidden_states, dim=-1, keepdim=True).hypot_(min_length)
        return (hidden_states / lengths).mul_(scaled_weight)

    def project(self, hidden_states: Tensor, linear: FusedLinear, residual: Tensor | None = None) -> Sequence[Tensor]:
        """Return one output per layer of `linear`, or a single output if it has an activation."""
        hidden_states = self.normalize(hidden_states, linear.norm)
        outputs = self.selector(hidden_states, linear.layers)
        for output, adapter in zip(outputs, linear.adapters, strict=False):
            output.add_(adapter(hidden_states))
        if linear.activation is not None:
            return [self.activate(linear.activation, *outputs)]
        return outputs if residual is None else [outputs[0].add_(residual, alpha=linear.residual_scale)]

    def activate(self, activation: str, inputs: Tensor, multiplier: Tensor | None = None) -> Tensor:
        output = ACTIVATIONS[activation](inputs)
        return output if multiplier is None else output.mul_(multiplier)

    def rotate_and_cache(
        self,
        states: Sequence[Tensor],
        buffer: Tensor,
        cache_indices: Tensor,
        rotary: RotaryInputs | None = None,
        head_norms: Sequence[RMSNormWeights | None] = (None, None),
    ) -> Tensor:
        """Normalize and rotate query and key, write key and value to `buffer` [2, B, K, S, E], and return the query.

        `states` are the query, key and value projections [B, T, heads * E].
        """
        (batch_size, token_count, _), head_dim = states[0].shape, buffer.shape[4]
        query, key, value = (tensor.view(batch_size, token_count, -1, head_dim) for tensor in states)
        query, key = self.normalize(query, head_norms[0]), self.normalize(key, head_norms[1])
        if rotary is not None:
            query, key = rotary.apply(query), rotary.apply(key)
        buffer.index_copy_(3, cache_indices, torch.stack([key, value]).transpose(2, 3))
        return query

    def attend(self, query: Tensor, key: Tensor, value: Tensor, plan: AttentionPlan, scale: float) -> Tensor:
        return compute_attention(query, key, value, plan, scale)
