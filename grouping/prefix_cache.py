"""Prefix caching: a KV cache records how its prompt was prefilled, and a later call reuses what would be identical.

B batch size, N tokens.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from ..common.kv_cache import crop_cache
from ..common.tensor_ops import get_common_prefix_length
from .configuration import GroupSettings
from .plan import NO_TOKEN, GroupedPrompt, MergedStates
from .retrieval.prompt_parser import find_headers
from .retrieval.sentence_encoder import KnownVectors

PADDING = NO_TOKEN - 1


@dataclass(frozen=True)
class PromptCacheLayout:
    """The positions of a prompt in the cache, and the inputs that determined them."""

    prompt_ids: Tensor
    settings: GroupSettings
    masks: dict[str, Tensor]  # the attention mask, and the masks of `group` that were passed
    grouped: GroupedPrompt | None  # None for the base model's prefill
    embedding_cache: KnownVectors = field(default_factory=dict)  # of its sentences, and of earlier prompts'

    @property
    def removed_count(self) -> int:
        """The number of tokens minus the number of positions."""
        return 0 if self.grouped is None else self.prompt_ids.shape[1] - self.grouped.ids.shape[1]

    @property
    def merged_states(self) -> MergedStates:
        return [None] * len(self.prompt_ids) if self.grouped is None else self.grouped.merged_states

    @cached_property
    def sparse_ranges(self) -> list[range]:
        """The cache indices of each sequence that attend sparsely."""
        if self.grouped is None:
            return [range(0)] * len(self.prompt_ids)
        paddings, lengths = self.grouped.attention_mask.argmax(1).tolist(), self.grouped.sparse_prefix_lengths
        return [range(padding, padding + length) for padding, length in zip(paddings, lengths, strict=True)]

    def get_focus(self, batch_index: int) -> list[tuple[int, float]]:
        if self.grouped is None or self.grouped.focus_bias is None:
            return []
        indices = (bias := self.grouped.focus_bias[batch_index]).nonzero()[:, 0]
        return list(zip(indices.tolist(), bias[indices].tolist(), strict=True))

    def get_cached_ids(self, input_ids: Tensor) -> Tensor:
        """Return the token ID at each cache index, given `input_ids`, which start with this prompt."""
        ids, mask = self.prompt_ids, self.masks["attention_mask"]
        if self.grouped is not None:
            ids, mask = self.grouped.ids, self.grouped.attention_mask.bool()
        prompt_ids = ids.masked_fill(~mask, PADDING).to(input_ids.device)
        return torch.cat([prompt_ids, input_ids[:, self.prompt_ids.shape[1] :]], 1)


@dataclass(frozen=True)
class PrefixCacheMetadata:
    """An attribute of a cache, so it is copied with it."""

    layout: PromptCacheLayout
    input_ids: Tensor  # the prompt and the completion so far; the cache may have been cropped since
    is_continuable: bool = True

    def is_continued_by(
        self, input_ids: Tensor, overrides: dict[str, Any], masks: dict[str, Tensor], markers: dict[str, Any]
    ) -> bool:
        """Return whether `input_ids` is the same prompt under the same settings, with part of a completion.

        A caller who continues a completion need not pass the settings and masks again.
        """
        layout, length = self.layout, self.layout.prompt_ids.shape[1]
        prompt_ids, completion_ids = input_ids.tensor_split([length], dim=1)
        has_same_settings = replace(layout.settings, **overrides) == layout.settings
        if not (self.is_continuable and completion_ids.numel() and has_same_settings):
            return False
        if not torch.equal(prompt_ids, layout.prompt_ids.to(input_ids.device)):
            return False
        for name, mask in masks.items():
            if name not in layout.masks or not torch.equal(mask[..., :length], layout.masks[name].to(mask.device)):
                return False
        if any(find_headers(sequence, markers) for sequence in completion_ids):
            return False
        # Without chat markers, any text that the caller appended may be a new query.
        cached_ids = self.input_ids[:, : input_ids.shape[1]].to(input_ids.device)
        is_own_completion = input_ids.shape[1] <= self.input_ids.shape[1] + 1
        is_own_completion &= torch.equal(cached_ids, input_ids[:, : cached_ids.shape[1]])
        return is_own_completion or all(find_headers(sequence, markers) for sequence in prompt_ids)

    def get_reusable_length(self, layout: PromptCacheLayout, input_ids: Tensor) -> int:
        """Return how many leading positions a call with an empty cache would fill with the same keys and values."""
        cached_ids, new_ids = (
            self.layout.get_cached_ids(self.input_ids).to(input_ids.device),
            layout.get_cached_ids(input_ids),
        )
        length = get_common_prefix_length(cached_ids.T, new_ids.T)
        if layout is self.layout:
            return length
        for index, (old_range, new_range) in enumerate(
            zip(self.layout.sparse_ranges, layout.sparse_ranges, strict=True)
        ):
            if old_range != new_range or self.layout.get_focus(index) != layout.get_focus(index):
                length = min(length, old_range.stop, new_range.stop)
            changed = _find_changed_states(
                cached_ids[index, :length], self.layout.merged_states[index], layout.merged_states[index]
            )
            length = int((changed.cumsum(0) == 0).sum())
        return length


def _find_changed_states(cached_ids: Tensor, old_states: Tensor | None, new_states: Tensor | None) -> Tensor:
    """Return a mask of the positions whose states may differ although their token IDs are equal."""
    is_group = cached_ids == NO_TOKEN  # its vector may depend on the entire prompt
    if old_states is None or new_states is None:
        return is_group | (old_states is not new_states)  # the LoRA changes every position
    positions = (cached_ids != PADDING).cumsum(0) - 1
    is_merged = is_group | (positions < max(len(old_states), len(new_states)))
    return is_merged & (positions >= get_common_prefix_length(old_states, new_states))


def set_cache_metadata(cache: Cache, layout: PromptCacheLayout, input_ids: Tensor | None) -> None:
    """`input_ids` are all that the cache will contain after this step, or None if they are not known."""
    cache.prefix_metadata = None if input_ids is None else PrefixCacheMetadata(layout, input_ids)


def get_cache_metadata(cache: Cache | None) -> PrefixCacheMetadata | None:
    return getattr(cache, "prefix_metadata", None) if cache is not None and cache.get_seq_length() > 0 else None


def crop_to_prompt(cache: Cache) -> None:
    """Remove the completion, so that no later call continues it. This also repairs a call that was interrupted."""
    if (metadata := get_cache_metadata(cache)) is None:
        return
    layout = metadata.layout
    length = min(layout.prompt_ids.shape[1] - layout.removed_count, *(layer.get_seq_length() for layer in cache.layers))
    for layer in cache.layers:
        if excess := layer.get_seq_length() - length:
            layer.crop(-excess)
    cache.prefix_metadata = PrefixCacheMetadata(layout, layout.prompt_ids, is_continuable=False)


def crop_to_reusable_prefix(cache: Cache, layout: PromptCacheLayout, input_ids: Tensor, repeats: int) -> None:
    """Prepare `cache` for a call that runs each sequence `repeats` times."""
    if (metadata := get_cache_metadata(cache)) is None:
        # Other code filled it. As for the base model, the caller is responsible for its matching the token IDs.
        crop_cache(cache, input_ids.shape[1] - 1 if layout.grouped is None else 0)
        return
    has_same_batch_size = len(metadata.input_ids) == len(metadata.layout.prompt_ids) == len(input_ids)
    is_quantized_or_offloaded = cache.offloading or any(hasattr(layer, "nbits") for layer in cache.layers)
    is_unsupported = (is_quantized_or_offloaded and any(layout.sparse_ranges)) or (repeats > 1 and cache.is_compileable)
    if not has_same_batch_size or is_unsupported:
        crop_cache(cache, 0)
        return
    # At least one token is prefilled, for its logits.
    crop_cache(
        cache, min(metadata.get_reusable_length(layout, input_ids), input_ids.shape[1] - 1 - layout.removed_count)
    )
    if repeats > 1:
        cache.batch_repeat_interleave(repeats)
