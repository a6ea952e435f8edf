"""What a policy decides for one unpadded prompt, and the padded batch that those plans make.

B batch size, N tokens, P positions, G groups, Q quoted positions, D hidden size.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..common.tensor_ops import compute_position_ids, get_span_indices, shift_left
from .configuration import GroupSettings
from .retrieval.prompt_parser import Prompt

NO_TOKEN = -1

# For each sequence, the states [G, D] of its first positions after the first layers, or None if it is not merged.
MergedStates = list[Tensor | None]


@dataclass(frozen=True)
class Quotes:
    """Passages that are repeated under a label."""

    source_mask: Tensor  # [N]: the repeated tokens
    token_ids: Tensor  # [Q], with labels and separators
    insert_indices: Tensor  # [Q], ascending: the token that each is inserted before

    def insert_into(self, values: Tensor, quote_values: Tensor, indices: Tensor | None = None) -> Tensor:
        """Insert `quote_values` [Q] among `values`, whose entries belong to the tokens `indices`, by default all."""
        indices = torch.arange(len(values), device=values.device) if indices is None else indices
        return torch.cat([quote_values, values])[torch.cat([self.insert_indices, indices]).argsort(stable=True)]


@dataclass(frozen=True)
class Plan:
    group_start_mask: Tensor  # [N]: the tokens that start a position
    sparse_prefix_length: int = 0  # in positions
    focus_bias: Tensor | None = None  # [N]: added to the scores of dense queries. It requires one position per token.
    quotes: Quotes | None = None
    groups: Tensor | None = None  # [G, D]: an input vector for each position that contains several tokens
    uses_adapter: bool = True  # whether `groups` still have to pass through the grouper's adapter
    merged_states: Tensor | None = None  # the LoRA acts if this is not None, even if it is empty

    @staticmethod
    def keep_all(token_ids: Tensor) -> "Plan":
        return Plan(torch.ones_like(token_ids, dtype=torch.bool))

    @staticmethod
    def from_groups(group_start_mask: Tensor, pooled: Tensor) -> "Plan":
        """`pooled` has a vector for every position. Those of single tokens are not used."""
        return Plan(group_start_mask, groups=pooled[shift_left(~group_start_mask)[group_start_mask]])

    @property
    def pooled_mask(self) -> Tensor:
        return ~self.group_start_mask | shift_left(~self.group_start_mask)

    @property
    def sparse_token_mask(self) -> Tensor:
        is_sparse = get_span_indices(self.group_start_mask) < self.sparse_prefix_length
        if self.quotes is not None:
            is_sparse[int(self.quotes.insert_indices[-1]) :] = False
        return is_sparse

    def map_to_positions(self, values: Tensor, use_quoted_ids: bool = False) -> Tensor:
        """Map `values` [N] to [P], with `NO_TOKEN` for a group and, unless `use_quoted_ids`, for a quote."""
        values = values.long().masked_fill(self.pooled_mask, NO_TOKEN)[self.group_start_mask]
        if self.quotes is None:
            return values
        quote_values = self.quotes.token_ids if use_quoted_ids else torch.full_like(self.quotes.token_ids, NO_TOKEN)
        return self.quotes.insert_into(values, quote_values, self.group_start_mask.nonzero()[:, 0])


class Policy(nn.Module):
    """Plans one prompt. `budget` is the maximum number of positions, or None if every token may have its own."""

    def can_plan(self, prompt: Prompt, settings: GroupSettings, budget: int | None) -> bool:
        """If this returns False, the policy `relevance` plans the prompt."""
        return True

    def plan(self, prompt: Prompt, settings: GroupSettings, budget: int | None, backbone: Any) -> Plan:
        """Not `forward`, because a device map would move `backbone`, like any argument, to the policy's device."""
        raise NotImplementedError


@dataclass(frozen=True)
class GroupedPrompt:
    """The plans of a batch, padded on the left."""

    inputs_embeds: Tensor  # [B, P, D]
    attention_mask: Tensor  # [B, P]
    starts: Tensor  # [B, N]: the tokens that start a position
    token_index: Tensor  # [B, P]: the index of a position's token, or -1 for a group, a quote or padding
    ids: Tensor  # [B, P]: a position's token ID, or -1 for a group or padding
    skimmed: Tensor  # [B, N]: the tokens that attend sparsely
    focused: Tensor  # [B, N]: the tokens whose keys get the focus bias
    repeated: Tensor  # [B, N]: the tokens that are quoted
    folded: Tensor  # [B, N]: the tokens that share a position
    sparse_prefix_lengths: list[int]  # in positions, excluding padding
    focus_bias: Tensor | None  # [B, P]
    merged_states: MergedStates

    @property
    def position_ids(self) -> Tensor:
        return compute_position_ids(self.attention_mask)

    @property
    def is_unmodified(self) -> bool:
        """Whether the base model's prefill gives the same result."""
        return not (any(self.sparse_prefix_lengths) or self.repeated.any() or self.folded.any() or self.is_merged)

    @property
    def is_merged(self) -> bool:
        return any(states is not None for states in self.merged_states)
