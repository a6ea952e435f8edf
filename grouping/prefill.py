"""Runs the backbone under an `ExecutionPlan`, and splits a prompt into chunks.

B batch size, T tokens, D hidden size.
"""

from collections.abc import Callable
from contextlib import nullcontext
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache
from transformers.modeling_outputs import BaseModelOutputWithPast, MoeModelOutputWithPast

from ..common.attention import BLOCK_SIZE
from ..common.compat import CACHE_ARGUMENT
from ..common.cpu_kernels import LinearKernelMode, Precision, suspend_kernel_mode
from ..common.decoding import Decoder
from ..common.fused_ops import FusedLinear, FusedOps, RotaryInputs
from ..common.kv_cache import preallocate_cache
from .execution_plan import ExecutionPlan, ExecutionPlanner
from .fused_layers import get_norm_weights
from .sparse_attention import DENSE_PREFIX_LENGTH

# Tokens per chunk. On a CPU the activations must fit in its caches.
CPU_CHUNK_SIZE, ACCELERATOR_CHUNK_SIZE = 8 * BLOCK_SIZE, 128 * BLOCK_SIZE


def split_into_chunks(
    planner: ExecutionPlanner, start: int, stop: int, chunk_size: int | None
) -> list[tuple[int, int]]:
    """Return the ranges of cache indices to prefill. Dense queries start a chunk, so most chunks have one precision."""
    if chunk_size is None and not any(planner.sparse_prefix_lengths):
        return [(start, stop)]  # the causal kernel needs no mask
    if chunk_size is None:
        token_count = CPU_CHUNK_SIZE if planner.attention_mask.is_cpu else ACCELERATOR_CHUNK_SIZE
        chunk_size = max(token_count // len(planner.attention_mask) // BLOCK_SIZE, 4) * BLOCK_SIZE
    boundaries = {start, stop, *range(DENSE_PREFIX_LENGTH % chunk_size, stop, chunk_size)}
    if (dense_start := min(planner.dense_starts)) - start >= BLOCK_SIZE:  # a shorter chunk is not worth a pass
        boundaries.add(dense_start)
    return list(pairwise(sorted(index for index in boundaries if start <= index <= stop)))


def run_backbone(
    backbone: Any, base_forward: Callable[..., Any], plan: ExecutionPlan, **inputs: Any
) -> BaseModelOutputWithPast:
    """`inputs` are the arguments of `base_forward`, with `inputs_embeds` and `position_ids`."""
    cache, is_cache_only = inputs.get(CACHE_ARGUMENT), plan.final_position_ids is not None
    is_int8 = plan.fused_layers is None and plan.ops.selector.precision is Precision.INT8
    with LinearKernelMode(plan.ops.selector) if is_int8 else nullcontext():
        if plan.fused_layers is None and not is_cache_only and plan.layer_count is None:
            # The base model builds no mask of its own when it gets one with four dimensions.
            inputs["attention_mask"] = plan.attention[0].key_bias[:, None, None]
            return base_forward(backbone, execution_plan=plan, **inputs)
        arguments = backbone, plan, inputs["inputs_embeds"], inputs["position_ids"]
        if plan.fused_layers is None:
            hidden_states = _run_modules(*arguments, cache)
        else:
            if cache is None and (
                backbone.config.use_cache if inputs.get("use_cache") is None else inputs["use_cache"]
            ):
                preallocate_cache(cache := DynamicCache(), len(plan.fused_layers), plan.key_count)
            with suspend_kernel_mode():
                hidden_states = _run_fused_layers(*arguments, _reserve_buffers(backbone, plan, cache))
            for layer in [] if cache is None else cache.layers:
                layer.set_length(plan.key_count)
    if is_cache_only:
        hidden_states = hidden_states[:, :0]
    elif plan.layer_count is None:
        hidden_states = backbone.norm(hidden_states)
    # A mixture of experts reads further fields of the output.
    output_class = MoeModelOutputWithPast if plan.fused_layers is None else BaseModelOutputWithPast
    return output_class(last_hidden_state=hidden_states, **{CACHE_ARGUMENT: cache})


def _run_modules(
    backbone: Any, plan: ExecutionPlan, inputs_embeds: Tensor, position_ids: Tensor, cache: Cache | None
) -> Tensor:
    """The base model's loop over its layers, for a part of the prompt or of the layers."""
    config, token_count = backbone.config, inputs_embeds.shape[1]
    hidden_states = inputs_embeds * getattr(config, "embedding_multiplier", 1)
    if plan.final_position_ids is not None:
        position_ids = torch.cat([position_ids, plan.final_position_ids], 1)
    position_embeddings = {}
    for layer, rope_arguments in zip(backbone.layers[: plan.layer_count], config.get_rope_arguments(), strict=False):
        if rope_arguments not in position_embeddings:
            cos, sin = backbone.rotary_emb(hidden_states, position_ids, *rope_arguments)
            position_embeddings[rope_arguments] = cos[:, :token_count], sin[:, :token_count]
        hidden_states = layer(
            hidden_states,
            position_embeddings=position_embeddings[rope_arguments],
            execution_plan=plan,
            **{CACHE_ARGUMENT: cache},
        )
    return hidden_states


def _reserve_buffers(backbone: Any, plan: ExecutionPlan, cache: Cache | None) -> list[Tensor]:
    """Return each layer's buffer of keys and values. Without a cache, all layers reuse one."""
    batch_size, head_dim = len(plan.attention[0].key_bias), backbone.layers[0].self_attn.head_dim
    shape = batch_size, backbone.config.num_key_value_heads, plan.key_count, head_dim
    template = backbone.norm.weight.new_empty(()).expand(shape)
    if cache is None:
        return [template.new_empty(2, *shape)] * len(plan.attention)
    return [layer.reserve(plan.key_count, template) for layer in cache.layers]


def _run_fused_layers(
    backbone: Any, plan: ExecutionPlan, hidden_states: Tensor, position_ids: Tensor, buffers: list[Tensor]
) -> Tensor:
    assert plan.fused_layers is not None
    rotary = RotaryInputs.from_position_embeddings(*backbone.rotary_emb(hidden_states, position_ids))
    merge_depth = None if plan.merged_states is None else backbone.config.group_merging["depth"]
    for index, layer in enumerate(plan.fused_layers[: plan.layer_count]):
        if index == merge_depth:
            hidden_states = plan.insert_merged_states(hidden_states)
        buffer, attention_plan = buffers[index], plan.attention[index]
        query = layer.update_cache(plan.ops, hidden_states, rotary, buffer, attention_plan)
        if plan.final_position_ids is None or index < len(buffers) - 1:
            cached_states = buffer.narrow(3, 0, plan.key_count)
            hidden_states = layer.compute_output(plan.ops, hidden_states, query, cached_states, attention_plan)
    return hidden_states


def build_decoder(
    model: Any, planner: ExecutionPlanner, ops: FusedOps, cache: Cache, position_offsets: Tensor
) -> Decoder:
    """A token's position is its cache index plus its sequence's entry in `position_offsets` [B, 1]."""
    backbone, lm_head = model.model, FusedLinear.from_modules(model.lm_head, norm=get_norm_weights(model.model.norm))

    def step(token_ids: Tensor, cache_indices: Tensor, key_count: int) -> Tensor:
        plan = planner.build_decode_plan(cache_indices, key_count, ops)
        inputs = backbone.embed_tokens(token_ids), cache_indices + position_offsets
        hidden_states = _run_fused_layers(backbone, plan, *inputs, [layer.buffer for layer in cache.layers])
        return ops.project(hidden_states, lm_head)[0]

    return Decoder(step, cache)
