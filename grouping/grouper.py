"""Runs a policy on each prompt of a batch, and pads the plans into one `GroupedPrompt`.

B batch size, N tokens.
"""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedConfig

from ..common.choices import NAMED_RATIOS
from ..common.compat import get_attention_implementation
from ..common.errors import InputError
from ..common.fused_ops import FusedOps
from .configuration import GroupSettings
from .lora import build_lora, register_lora_hooks
from .plan import NO_TOKEN, GroupedPrompt, Plan
from .policies.learned import LearnedPolicy
from .policies.relevance import RelevancePolicy
from .policies.words import WordsPolicy
from .retrieval.prompt_parser import Prompt, read_prompt
from .retrieval.sentence_encoder import KnownVectors, SentenceEncoder
from .retrieval.token_table import TokenTable

POLICIES = {"relevance": RelevancePolicy, "learned": LearnedPolicy, "words": WordsPolicy}
MAX_PROMPT_TOKENS = 4_000_000
# "fit" reserves this fraction of the context length for the completion, up to a number of positions.
COMPLETION_FRACTION, MAX_COMPLETION_POSITIONS = 0.125, 1024
# On shorter prompts, sparse prefill saves less time than planning takes.
MIN_SPARSE_TOKENS_CPU, MIN_SPARSE_TOKENS_TRITON, MIN_SPARSE_TOKENS_OTHER = 1024, 8192, 24_576


class Grouper(nn.Module):
    def __init__(self, config: PreTrainedConfig, layers: nn.ModuleList, adapter_class: type[nn.Module]) -> None:
        super().__init__()
        if get_attention_implementation(config) == "vllm":
            config.group_settings().reject_grouping("vLLM", "or pass it the embeddings from PromptGrouper")
        self.config = config
        self.table = TokenTable(config.token_table_size)
        self.encoder = SentenceEncoder(config.group_encoder) if config.group_encoder else None
        self.policies = nn.ModuleDict({name: cls(config, layers[0], adapter_class) for name, cls in POLICIES.items()})
        self.adapter = adapter_class(config)
        merging = config.group_merging
        self.lora = build_lora(layers, merging["depth"], merging["rank"]) if merging else None

    def build_inputs(
        self,
        backbone: Any,
        input_ids: Tensor,
        attention_mask: Tensor,
        prompt_lengths: list[int],
        settings: GroupSettings,
        protected_mask: Tensor,
        request_mask: Tensor,
        embedding_cache: KnownVectors,
    ) -> GroupedPrompt:
        """Plan each sequence independently. Tokens after a sequence's prompt length stay unchanged."""
        plans, embeds, masks, token_indices, position_token_ids, focus_biases = [], [], [], [], [], []
        starts, skimmed, focused, repeated, folded = (torch.zeros_like(attention_mask) for _ in range(5))
        for batch_index, length in enumerate(prompt_lengths):
            token_ids, indices = input_ids[batch_index], attention_mask[batch_index, :length].nonzero()[:, 0]
            prompt = batch_index, indices
            plan = self._plan(
                backbone, input_ids[prompt], settings, protected_mask[prompt], request_mask[prompt], embedding_cache
            )
            plans.append(plan)
            starts[prompt], starts[batch_index, length:] = plan.group_start_mask, True
            folded[prompt], skimmed[prompt] = plan.pooled_mask, plan.sparse_token_mask
            if plan.quotes is not None:
                repeated[prompt] = plan.quotes.source_mask

            later_indices = torch.arange(length, len(token_ids), device=token_ids.device)
            token_indices.append(torch.cat([plan.map_to_positions(indices), later_indices]))
            ids = torch.cat([plan.map_to_positions(token_ids[indices], use_quoted_ids=True), token_ids[length:]])
            position_token_ids.append(ids)
            later_mask = attention_mask[batch_index, length:].long()
            masks.append(nn.functional.pad(later_mask, (len(ids) - len(later_mask), 0), value=1))
            embeds.append(self._embed(backbone, ids, plan))
            focus_biases.append(torch.zeros_like(ids, dtype=torch.float32))
            if plan.focus_bias is not None:
                focused[prompt], focus_biases[-1][: len(indices)] = plan.focus_bias > 0, plan.focus_bias
        if any(plan.merged_states is not None for plan in plans):
            register_lora_hooks(self.lora, backbone.layers, self.config.group_merging["depth"])
        return GroupedPrompt(
            inputs_embeds=_pad_left(embeds, 0),
            attention_mask=_pad_left(masks, 0),
            starts=starts,
            token_index=_pad_left(token_indices, NO_TOKEN),
            ids=_pad_left(position_token_ids, NO_TOKEN),
            skimmed=skimmed,
            focused=focused,
            repeated=repeated,
            folded=folded,
            sparse_prefix_lengths=[plan.sparse_prefix_length for plan in plans],
            focus_bias=_pad_left(focus_biases, 0) if any(plan.focus_bias is not None for plan in plans) else None,
            merged_states=[plan.merged_states for plan in plans],
        )

    def _embed(self, backbone: Any, position_token_ids: Tensor, plan: Plan) -> Tensor:
        embeds = backbone.embed_tokens(position_token_ids.clamp(min=0))
        if plan.groups is None:
            return embeds
        groups = plan.groups.to(backbone.dtype)
        return embeds.index_put(
            (position_token_ids == NO_TOKEN,), self.adapter(groups) if plan.uses_adapter else groups
        )

    def needs_plan(self, token_count: int, settings: GroupSettings, backbone: Any) -> bool:
        if settings.group_ratio == 1 or token_count < max(self.config.group_min_tokens, 1):
            return False
        if not settings.uses_sparse_prefill or token_count > self.config.context_window:
            return True
        if backbone.device.type == "cpu":
            return token_count >= MIN_SPARSE_TOKENS_CPU
        has_triton = type(backbone.select_ops()) is not FusedOps
        return token_count >= (MIN_SPARSE_TOKENS_TRITON if has_triton else MIN_SPARSE_TOKENS_OTHER)

    def check_length(self, tokens: int, settings: GroupSettings, is_estimate: bool = False) -> None:
        """Reject a prompt that no plan could fit. An estimate must be a lower bound."""
        size, window = f"over {tokens:,}" if is_estimate else f"{tokens:,}", self.config.context_window
        if tokens > MAX_PROMPT_TOKENS:
            raise InputError(f"the prompt has {size} tokens, but the limit is {MAX_PROMPT_TOKENS:,}")
        if settings.group_ratio == "auto" and settings.uses_sparse_prefill and tokens > window:
            raise InputError(
                f'the prompt has {size} tokens, but the backbone\'s window is {window}, and "auto" drops nothing: '
                'shorten it, or set the ratio to "fit", which keeps the passages that match the request best'
            )
        if is_estimate and settings.group_ratio == 1 and tokens > window:
            raise InputError(f"the prompt has {size} tokens, but the backbone's window is {window}")

    def _plan(
        self,
        backbone: Any,
        token_ids: Tensor,
        settings: GroupSettings,
        protected_mask: Tensor,
        request_mask: Tensor,
        embedding_cache: KnownVectors,
    ) -> Plan:
        self.check_length(len(token_ids), settings)
        if not self.needs_plan(len(token_ids), settings, backbone):
            return Plan.keep_all(token_ids)
        ratio, context_length = settings.group_ratio, self.config.context_window
        has_budget = ratio not in NAMED_RATIOS or (ratio == "fit" and len(token_ids) > context_length)
        is_grouping = has_budget or not settings.uses_sparse_prefill
        # Sparse prefill keeps every token, so it has no use for further protected ones.
        markers, protected_mask = self.config.turn_markers or {}, protected_mask & is_grouping
        prompt = read_prompt(self.table(token_ids), backbone.embed_tokens, markers, protected_mask, request_mask)
        prompt, budget = replace(prompt, encoder=self.encoder, known_vectors=embedding_cache), None
        if has_budget and ratio == "fit":
            budget = context_length - min(int(COMPLETION_FRACTION * context_length), MAX_COMPLETION_POSITIONS)
            if prompt.forced_starts.sum() > budget:
                prompt = prompt.with_open_system_turn()
            budget = max(budget, int(prompt.forced_starts.sum()))
        elif has_budget:
            budget = compute_position_budget(prompt, float(ratio))
        if is_grouping and prompt.protected.all():
            return Plan.keep_all(token_ids)
        policy: Any = self.policies[settings.group_policy]
        if not policy.can_plan(prompt, settings, budget):
            policy = self.policies["relevance"]
        return policy.plan(prompt, settings, budget, backbone)


def compute_position_budget(prompt: Prompt, ratio: float) -> int:
    """Return ceil(N / ratio). If the protected tokens alone need more, the ratio applies to the other tokens."""
    budget, protected_count = math.ceil(len(prompt) / ratio), int(prompt.protected.sum())
    if protected_count > budget:
        budget = protected_count + math.ceil((len(prompt) - protected_count) / ratio)
    return max(budget, int(prompt.forced_starts.sum()))


def _pad_left(sequences: list[Tensor], value: int) -> Tensor:
    if len(sequences) == 1:
        return sequences[0][None]
    return pad_sequence(sequences, batch_first=True, padding_value=value, padding_side="left")
