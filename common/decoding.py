"""Decode steps on a preallocated cache: a CUDA graph on a GPU, and n-gram drafts on a CPU.

B batch size, T tokens, V vocabulary size.
"""

import functools
import sys
import threading
from collections.abc import Callable

import torch
from torch import Tensor
from transformers import Cache

from .ngram_drafts import propose_draft

# (token IDs [B, T], their cache indices [T], the number of keys to attend over) -> logits [B, T, V]
DecodeStep = Callable[[Tensor, Tensor, int], Tensor]


@functools.lru_cache(maxsize=32)
def _get_capture_stream(device: torch.device, thread_id: int) -> torch.cuda.Stream:
    """One per thread, because cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)


class _CudaGraph:
    def __init__(self, step: DecodeStep, token_ids: Tensor, key_count: int) -> None:
        self.token_ids, self.cache_indices = token_ids.clone(), token_ids.new_zeros(1)
        self.graph = torch.cuda.CUDAGraph()
        # `torch.cuda.graph` would synchronize, and empty the allocator's cache, in every call of `generate`.
        with torch.cuda.stream(_get_capture_stream(token_ids.device, threading.get_ident())):
            self.graph.capture_begin(capture_error_mode="thread_local")
            try:
                self.logits = step(self.token_ids, self.cache_indices, key_count)
            finally:
                self.graph.capture_end()

    def replay(self, token_ids: Tensor, cache_length: int) -> Tensor:
        self.token_ids.copy_(token_ids)
        self.cache_indices.fill_(cache_length)
        self.graph.replay()
        return self.logits.clone()


class Decoder:
    """Runs the decode steps of one `generate` call on a preallocated cache.

    On a CPU, a step also computes the logits of a draft, whose keys and values go past the end of the cache. While the
    loop chooses the drafted tokens, later steps only return those logits.
    """

    def __init__(self, step: DecodeStep, cache: Cache, max_cache_length: int = sys.maxsize) -> None:
        self.step, self.cache, self.max_cache_length = step, cache, max_cache_length
        self._drafts: dict[int, tuple[int, Tensor]] = {}  # {cache index: (token ID, logits)}
        self._graph: _CudaGraph | None = None
        self._buffers: list[Tensor] = []
        self._is_warm = False

    def __call__(self, input_ids: Tensor) -> Tensor:
        """Return the logits [B, 1, V] for the last of `input_ids`. The cache contains the others."""
        first_layer = self.cache.layers[0]
        cache_length, device = first_layer.get_seq_length(), first_layer.keys.device
        token_ids = input_ids[:, -1:].to(device)
        # In half precision, the rounding of a row depends on how many rows are computed with it.
        if device.type == "cpu" and len(input_ids) == 1 and first_layer.keys.dtype == torch.float32:
            logits = self._decode_with_draft(input_ids[0].cpu(), cache_length)
        elif device.type == "cuda":
            with torch.cuda.device(device):
                logits = self._decode_with_graph(token_ids, cache_length)
        else:
            logits = self._run_step(token_ids, cache_length)
        for layer in self.cache.layers:
            layer.set_length(cache_length + 1)
        return logits

    def _reserve(self, length: int) -> None:
        if (
            not self._buffers
            or length > self._buffers[0].shape[3]
            or self.cache.layers[0].buffer is not self._buffers[0]
        ):
            self._buffers, self._graph = [], None  # frees each old buffer as it is replaced
            self._buffers = [layer.reserve(length, layer.keys) for layer in self.cache.layers]

    def _run_step(self, token_ids: Tensor, cache_length: int) -> Tensor:
        self._reserve(stop := cache_length + token_ids.shape[1])
        return self.step(token_ids, torch.arange(cache_length, stop, device=token_ids.device), stop)

    def _decode_with_graph(self, token_ids: Tensor, cache_length: int) -> Tensor:
        if not self._is_warm:  # kernels cannot be compiled during capture
            self._is_warm = True
            return self._run_step(token_ids, cache_length)
        self._reserve(cache_length + 1)
        if self._graph is None:
            self._graph = _CudaGraph(self.step, token_ids, min(buffer.shape[3] for buffer in self._buffers))
        return self._graph.replay(token_ids, cache_length)

    def _decode_with_draft(self, token_ids: Tensor, cache_length: int) -> Tensor:
        token_id = int(token_ids[-1])
        if cache_length not in self._drafts or self._drafts[cache_length][0] != token_id:
            step_ids = [token_id, *propose_draft(token_ids.numpy())][: self.max_cache_length - cache_length]
            with torch.inference_mode():
                logits = self._run_step(token_ids.new_tensor([step_ids]), cache_length)
            self._drafts = dict(enumerate(zip(step_ids, logits.split(1, 1), strict=True), cache_length))
        return self._drafts.pop(cache_length)[1].clone()
