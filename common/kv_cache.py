"""A KV cache layer that is written in place. B batch size, K key heads, S capacity, E head dimension."""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicLayer

MAX_SPARE_POSITIONS = 256


class PreallocatedCacheLayer(DynamicLayer):
    """A `DynamicLayer` whose `keys` and `values` are views of a larger buffer, which is updated in place."""

    buffer: Tensor | None = None  # [2, B, K, S, E]
    min_capacity = 0

    def reserve(self, length: int, template: Tensor) -> Tensor:
        """Return the buffer, with capacity for `length` positions of states such as `template` [B, K, *, E]."""
        if self.buffer is not None and length <= self.buffer.shape[3] and self._is_buffer_current(self.buffer):
            return self.buffer
        cached_length = self.get_seq_length()
        capacity = self.min_capacity if length <= self.min_capacity else length + MAX_SPARE_POSITIONS
        # A CUDA graph attends over the spare positions under a mask, so they must be finite.
        allocate = template.new_empty if template.is_cpu else template.new_zeros
        buffer = allocate(2, *template.shape[:2], capacity, template.shape[3])
        if cached_length:
            buffer[0, :, :, :cached_length], buffer[1, :, :, :cached_length] = self.keys, self.values
        self.buffer, self.dtype, self.device, self.is_initialized = buffer, buffer.dtype, buffer.device, True
        self.set_length(cached_length)
        return buffer

    def _is_buffer_current(self, buffer: Tensor) -> bool:
        """Return False if other code has replaced `keys` or `values`, or if `buffer` is read-only in this mode."""
        if self.keys is None or (buffer.is_inference() and not torch.is_inference_mode_enabled()):
            return False
        pointers = self.keys.data_ptr(), self.values.data_ptr()
        is_view = pointers == (buffer.data_ptr(), buffer.data_ptr() + buffer.nbytes // 2) or not self.keys.numel()
        return is_view and self.keys.shape[:2] == buffer.shape[1:3]

    def set_length(self, length: int) -> None:
        assert self.buffer is not None
        self.keys, self.values = self.buffer.narrow(3, 0, length).unbind()

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if torch.compiler.is_compiling() or key_states.requires_grad or value_states.requires_grad:
            return super().update(key_states, value_states, *args, **kwargs)
        start = self.get_seq_length()
        stop = start + key_states.shape[2]
        buffer = self.reserve(stop, key_states)
        buffer[0, :, :, start:stop], buffer[1, :, :, start:stop] = key_states, value_states
        self.set_length(stop)
        return self.keys, self.values

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.get_seq_length():
            for states in (self.keys, self.values):
                states.copy_(states.index_select(0, beam_idx.to(states.device)))


def preallocate_cache(cache: Cache, layer_count: int, capacity: int) -> bool:
    """Convert the dynamic layers of `cache` in place, and return whether it now has only preallocated layers."""
    if cache.offloading:
        return False
    if cache.layer_class_to_replicate is DynamicLayer:
        cache.layers.extend(DynamicLayer() for _ in range(layer_count - len(cache.layers)))
    for layer in cache.layers:
        if type(layer) in (DynamicLayer, PreallocatedCacheLayer):
            layer.__class__, layer.min_capacity = PreallocatedCacheLayer, capacity
    return is_preallocated(cache)


def is_preallocated(cache: Cache) -> bool:
    return bool(cache.layers) and all(type(layer) is PreallocatedCacheLayer for layer in cache.layers)


def crop_cache(cache: Cache, length: int) -> None:
    """Keep at most the first `length` positions. A cache that cannot be cropped is emptied."""
    if (excess := int(cache.get_seq_length()) - length) <= 0:
        return
    if cache.is_compileable:
        cache.reset()  # some releases cannot crop a static cache
    elif length and not any(cache.is_sliding):
        cache.crop(-excess)
    else:
        # On some releases `reset` keeps a dynamic layer's length, and `crop` keeps its batch size.
        cache.reset()
        for layer in cache.layers:
            layer.keys, layer.values, layer.is_initialized = None, None, False
