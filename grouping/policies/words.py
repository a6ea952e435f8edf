"""The `words` policy: our reading of Context Merging (Kolomeitsev, 2025).

The prompt passes through a copy of layer 0's attention. A token joins the one before it if it continues a word, or if
its attention to it passes a threshold, but not across a newline. A group is the mean of its attention outputs plus the
mean of its residual inputs.

N tokens, D width, H query heads, K key heads, E head width.
"""

import copy
from collections.abc import Mapping
from dataclasses import replace
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from ...common.tensor_ops import get_span_indices, shift_right, sum_by_span
from ..configuration import GroupSettings
from ..plan import Plan, Policy
from ..retrieval.prompt_parser import Prompt
from ..retrieval.token_table import Flag

# Attention weights exist for this many queries at a time, so that memory is linear in the prompt.
QUERY_BLOCK = 128

# The front attention's modules, and the modules of layer 0 that they start as. The names differ, so that a LoRA on
# `q_proj` leaves a copy alone.
FRONT_SOURCES = {
    "norm": "input_layernorm",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "output": "self_attn.o_proj",
    "query_norm": "self_attn.q_norm",
    "key_norm": "self_attn.k_norm",
}


def _front_modules(layer: Any) -> dict[str, nn.Module]:
    has_head_norms = hasattr(layer.self_attn, "q_norm")
    paths = {name: path for name, path in FRONT_SOURCES.items() if has_head_norms or not name.endswith("_norm")}
    return dict.fromkeys(FRONT_SOURCES, nn.Identity()) | {name: attrgetter(path)(layer) for name, path in paths.items()}


def _front_attention(
    front: Mapping[str, nn.Module], embeddings: Tensor, rotary: nn.Module, head_width: int
) -> tuple[Tensor, Tensor]:
    """[N, D] -> the attention outputs [N, D], and the heads' mean attention to the previous token [N]."""
    hidden = front["norm"](embeddings)[None]
    heads = (1, len(embeddings), -1, head_width)
    query = front["query_norm"](front["query"](hidden).view(heads)).transpose(1, 2)
    key = front["key_norm"](front["key"](hidden).view(heads)).transpose(1, 2)
    value = front["value"](hidden).view(heads).transpose(1, 2)
    positions = torch.arange(len(embeddings), device=embeddings.device)
    query, key = apply_rotary_pos_emb(query, key, *rotary(hidden, positions[None]))

    mixed = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
    return front["output"](mixed[0].transpose(0, 1).flatten(1)), _attention_to_previous(query[0], key[0])


@torch.no_grad()
def _attention_to_previous(query: Tensor, key: Tensor) -> Tensor:
    query = query.float().unflatten(0, (len(key), -1)) * query.shape[-1] ** -0.5  # [K, H / K, N, E]
    key = key.float()
    future = query.new_full((QUERY_BLOCK, QUERY_BLOCK), -torch.inf).triu(1)
    attention = [query.new_zeros(1)]
    for start in range(1, key.shape[1], QUERY_BLOCK):
        block = query[:, :, start : start + QUERY_BLOCK]
        size = block.shape[2]
        scores = (block.flatten(1, 2) @ key[:, : start + size].mT).view(-1, size, start + size)
        scores[:, :, start:] += future[:size, :size]
        attention.append(scores.softmax(-1).diagonal(start - 1, 1, 2).mean(0))
    return torch.cat(attention)


class WordsPolicy(Policy):
    """A model that is made for it has a copy of layer 0's attention, since its recipe goes on to train that layer."""

    def __init__(self, config: PreTrainedConfig, backbone_layer: Any, adapter_class: type[nn.Module]) -> None:
        super().__init__()
        has_copy = "words" in config.group_weights_for and config.has_llamas_attention
        self.front: Any = nn.ModuleDict(copy.deepcopy(_front_modules(backbone_layer))) if has_copy else None
        self.head_width = backbone_layer.self_attn.head_dim
        self.has_lora = config.merging_policy == "words"

    def plan(self, prompt: Prompt, settings: GroupSettings, budget: int | None, backbone: PreTrainedModel) -> Plan:
        embeddings = prompt.distinct_embeddings.to(backbone.dtype)[prompt.embedding_rows]
        front = self.front or _front_modules(backbone.layers[0])
        outputs, attention = _front_attention(front, embeddings, backbone.rotary_emb, self.head_width)

        tokens = prompt.tokens
        newline = tokens.has(Flag.NEWLINE) | shift_right(tokens.has(Flag.NEWLINE))
        word = tokens.has(Flag.SPACE_FIRST) | shift_right(tokens.has(Flag.SPACE_LAST))
        starts = prompt.forced_starts | newline | (word & (attention <= settings.group_threshold))
        if budget is not None and starts.sum() > budget:
            # As if the threshold were lower. Lines join only if the budget is smaller than their number.
            firmness = starts * (2 - attention + 2 * newline + 4 * prompt.forced_starts)
            starts = torch.zeros_like(starts).index_fill(0, firmness.topk(budget).indices, True)

        sums = sum_by_span(outputs.float() + embeddings.float(), starts)
        plan = Plan.from_groups(starts, sums / get_span_indices(starts).bincount()[:, None])
        return replace(plan, merged_states=embeddings.new_empty(0, embeddings.shape[1])) if self.has_lora else plan
