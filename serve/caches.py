"""Keeps the caches of earlier prompts under a memory budget, and finds the one that serves a new prompt best."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache

from longreach.common.tensor_ops import get_common_prefix_length
from longreach.grouping.prefix_cache import crop_to_prompt, get_cache_metadata

# A shorter prompt is soon read again, and so is a shorter end that another prompt replaces.
MIN_KEPT_TOKENS = 1024
MIN_SHARED_TOKENS = 256


@dataclass(eq=False)
class _Entry:
    ids: Tensor
    cache_key: Any
    cache: Cache
    size: int  # in bytes


class CacheStore:
    """Finds the cache with the longest common prefix among the entries whose `cache_key` equals the request's."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self._entries: list[_Entry] = []  # the one that was used last is last

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self._entries)

    def take(self, ids: Tensor, cache_key: Any, needed: int) -> Cache:
        """A cache for this prompt [N], with room in the budget for it to grow to `needed` bytes."""
        cache = DynamicCache()  # without a config, sliding-window layers keep every position, so they can be cropped
        shared = {
            entry: get_common_prefix_length(entry.ids, ids) for entry in self._entries if entry.cache_key == cache_key
        }
        best = max(shared, key=shared.__getitem__, default=None)
        if best is not None and len(ids) >= MIN_KEPT_TOKENS and shared[best] >= MIN_SHARED_TOKENS:
            if len(best.ids) - shared[best] < MIN_KEPT_TOKENS or best.size + needed > self.budget:
                self._entries.remove(best)
                cache = best.cache
            else:  # the rest of it may be another document
                self._make_room(needed, spared=best)
                for number, layer in enumerate(best.cache.layers):
                    cache.update(layer.keys[:, :, : shared[best]], layer.values[:, :, : shared[best]], number)
                cache.prefix_metadata = best.cache.prefix_metadata
        self._make_room(needed)
        return cache

    def give_back(self, ids: Tensor, cache_key: Any, cache: Cache, layers: int) -> None:
        """Also after a call that broke off between two of the model's `layers`."""
        if len(ids) < MIN_KEPT_TOKENS or len(cache.layers) < layers:
            return
        crop_to_prompt(cache)
        if (contents := get_cache_metadata(cache)) is None:
            return
        tensors = [
            *(states for layer in cache.layers for states in (layer.keys, layer.values)),
            ids,
            *contents.layout.embedding_cache.values(),
        ]
        if contents.layout.grouped is not None:
            tensors += filter(torch.is_tensor, vars(contents.layout.grouped).values())
        storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
        if (size := sum(storage.nbytes() for storage in storages.values())) <= self.budget:
            self._make_room(size)
            self._entries.append(_Entry(ids, cache_key, cache, size))

    def _make_room(self, needed: int, spared: _Entry | None = None) -> None:
        for entry in list(self._entries):
            if self.size + needed > self.budget and entry is not spared:
                self._entries.remove(entry)
