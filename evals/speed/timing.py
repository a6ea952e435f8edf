"""Times and sizes one call of `generate`."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import psutil
import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile
from transformers import PreTrainedModel
from transformers.generation import BaseStreamer

from longreach.common.compat import CACHE_ARGUMENT
from longreach.grouping.plan import GroupedPrompt
from longreach.grouping.prefix_cache import get_cache_metadata

MEMORY_SAMPLING_SECONDS = 0.05


@dataclass(frozen=True)
class TimedReply:
    reply_ids: list[int]
    prompt_tokens: int
    positions: int
    cache_bytes: int
    peak_memory_bytes: int
    first_token_seconds: float  # grouping included
    tokens_per_second: float | None  # after the first
    plan: GroupedPrompt | None


class _Clock(BaseStreamer):
    """Notes when the prompt and each token arrive, on their way to another streamer."""

    def __init__(self, streamer: BaseStreamer | None) -> None:
        self.streamer = streamer
        self.times: list[float] = []

    def put(self, value: Tensor) -> None:
        self.times.append(time.perf_counter())
        if self.streamer is not None:
            self.streamer.put(value)

    def end(self) -> None:
        if self.streamer is not None:
            self.streamer.end()


@contextmanager
def memory_samples(device: torch.device) -> Iterator[list[int]]:
    """The GPU's peak of allocated bytes, or else samples of the process's resident bytes."""
    samples: list[int] = []
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        yield samples
        samples.append(torch.cuda.max_memory_allocated(device))
        return

    process, done = psutil.Process(), threading.Event()

    def sample() -> None:
        while not done.wait(MEMORY_SAMPLING_SECONDS):
            samples.append(process.memory_info().rss)

    threading.Thread(target=sample, daemon=True).start()
    try:
        yield samples
    finally:
        done.set()
    samples.append(process.memory_info().rss)


def allocated_peak(run: Callable[[], object], device: torch.device) -> int:
    """The most bytes of new tensors at once, between operations. Resident memory would hide them behind the weights."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        run()
    events = sorted(profiler.events(), key=lambda event: event.time_range.start)
    usage = "self_cpu_memory_usage" if device.type == "cpu" else "self_device_memory_usage"
    return max(accumulate(getattr(event, usage) for event in events))


def timed_generate(
    model: PreTrainedModel, input_ids: Tensor, streamer: BaseStreamer | None = None, **options: Any
) -> TimedReply:
    """Time `generate` of a grouped or a base model. Of a batch, the first completion is returned."""
    clock, input_ids = _Clock(streamer), input_ids.to(model.device)
    options["attention_mask"] = options.get("attention_mask", torch.ones_like(input_ids)).to(model.device)
    options |= {"use_cache": True, "return_dict_in_generate": True}
    with memory_samples(model.device) as memory:
        start = time.perf_counter()
        output = model.generate(input_ids, streamer=clock, **options)

    reply_ids, cache = output.sequences[0, input_ids.shape[1] :].tolist(), output[CACHE_ARGUMENT]
    later_tokens = len(reply_ids) - 1  # the last one was never fed, so as many are in the cache
    return TimedReply(
        reply_ids=reply_ids,
        prompt_tokens=input_ids.shape[1],
        positions=int(cache.get_seq_length()) - later_tokens,
        cache_bytes=sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers),
        peak_memory_bytes=max(memory),
        first_token_seconds=clock.times[1] - start,
        tokens_per_second=later_tokens / (clock.times[-1] - clock.times[1]) if later_tokens else None,
        plan=metadata.layout.grouped if (metadata := get_cache_metadata(cache)) else None,
    )
