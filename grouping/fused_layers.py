"""Llama's decoder layer, written with `FusedOps`. It serves the backbones that set `supports_fused_layers`.

B batch size, T tokens, D hidden size, K key heads, S cache capacity, E head dimension.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from ..common.attention import AttentionPlan
from ..common.fused_ops import FusedLinear, FusedOps, RMSNormWeights, RotaryInputs


def get_norm_weights(norm: Any) -> RMSNormWeights | None:
    return None if norm is None else RMSNormWeights(norm.weight, norm.variance_epsilon)


@dataclass(frozen=True)
class FusedLayer:
    qkv_proj: FusedLinear
    o_proj: FusedLinear
    gate_up_proj: FusedLinear
    down_proj: FusedLinear
    head_norms: list[RMSNormWeights | None]
    uses_rope: bool
    scale: float

    def update_cache(
        self, ops: FusedOps, hidden_states: Tensor, rotary: RotaryInputs, buffer: Tensor, plan: AttentionPlan
    ) -> Tensor:
        """Write the keys and values of `hidden_states` [B, T, D] to `buffer` [2, B, K, S, E], and return the query."""
        states = ops.project(hidden_states, self.qkv_proj)
        return ops.rotate_and_cache(
            states, buffer, plan.query_indices, rotary if self.uses_rope else None, self.head_norms
        )

    def compute_output(
        self, ops: FusedOps, hidden_states: Tensor, query: Tensor, cached_states: Tensor, plan: AttentionPlan
    ) -> Tensor:
        attn_output = ops.attend(query, cached_states[0], cached_states[1], plan, self.scale).flatten(2)
        (hidden_states,) = ops.project(attn_output, self.o_proj, residual=hidden_states)
        (activations,) = ops.project(hidden_states, self.gate_up_proj)
        return ops.project(activations, self.down_proj, residual=hidden_states)[0]


def build_fused_layer(backbone: Any, layer_idx: int, lora_mask: Tensor | None) -> FusedLayer:
    layer, lora = backbone.layers[layer_idx], backbone.grouper.lora

    def fuse(parent: str, *names: str, **options: Any) -> FusedLinear:
        if lora_mask is not None and layer_idx >= backbone.config.group_merging["depth"]:
            options["adapters"] = [partial(lora[f"{layer_idx}_{parent}_{name}"], lora_mask=lora_mask) for name in names]
        return FusedLinear.from_modules(*(getattr(getattr(layer, parent), name) for name in names), **options)

    mlp_norm = get_norm_weights(layer.post_attention_layernorm)
    return FusedLayer(
        qkv_proj=fuse("self_attn", "q_proj", "k_proj", "v_proj", norm=get_norm_weights(layer.input_layernorm)),
        o_proj=fuse("self_attn", "o_proj"),
        gate_up_proj=fuse("mlp", "gate_proj", "up_proj", norm=mlp_norm, activation=backbone.config.hidden_act),
        down_proj=fuse("mlp", "down_proj"),
        head_norms=[get_norm_weights(getattr(layer.self_attn, name, None)) for name in ("q_norm", "k_norm")],
        uses_rope=bool(getattr(layer.self_attn, "use_rope", True)),
        scale=layer.self_attn.scaling,
    )
