"""Times rivals in turns, in one process, and gives their ratios with a spread."""

import logging
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from matplotlib.figure import Figure
from tqdm import trange
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from longreach.common.compat import get_attention_implementation
from longreach.evals.speed.timing import memory_samples

LONGREACH = (sys.executable, "-m", "longreach")

Figures = dict[str, Any]
Run = Callable[[], object]


def race(
    ours: Run, rival: Run, rounds: int, device: torch.device, reset: Run = lambda: None, warm_up: bool = True
) -> Figures:
    """`speedup` is the rival's time over ours, round by round, after a round to warm up. `reset` is not timed."""
    seconds: dict[str, list[float]] = {"ours": [], "rival": []}
    peaks = dict.fromkeys(seconds, 0)
    for number in trange(0 if warm_up else 1, rounds + 1, unit="round", disable=None, leave=False):
        # Each goes first in turn, since the second finds the caches warm.
        for name, run in [("ours", ours), ("rival", rival)][:: 1 if number % 2 else -1]:
            reset()
            with memory_samples(device) as memory:
                start = time.perf_counter()
                run()
                if device.type != "cpu":
                    torch.accelerator.synchronize(device)
                if number > 0:
                    seconds[name].append(time.perf_counter() - start)
            peaks[name] = max(peaks[name], *memory)
    return {
        "speedup": spread(theirs / own for own, theirs in zip(*seconds.values(), strict=True)),
        "seconds": {name: round(statistics.median(times), 4) for name, times in seconds.items()},
        "peak_memory_bytes": peaks,
    }


def race_commands(ours: list[object], rival: list[object], rounds: int) -> Figures:
    """Two programs, from start to exit."""
    runs = [partial(subprocess.run, list(map(str, line)), check=True, capture_output=True) for line in (ours, rival)]
    figures = race(runs[0], runs[1], rounds, torch.device("cpu"))
    del figures["peak_memory_bytes"]  # this process's
    return figures


def text_pipeline(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> Callable[..., object]:
    """Without its list of all stock models, which it logs for a class that was imported, not loaded as remote code."""
    logging.disable(logging.ERROR)
    try:
        return transformers.pipeline("text-generation", model, tokenizer=tokenizer, device=model.device)
    finally:
        logging.disable(logging.NOTSET)


def spread(values: Iterable[float]) -> dict[str, float]:
    ordered = sorted(values)
    return {"median": round(statistics.median(ordered), 3), "min": round(ordered[0], 3), "max": round(ordered[-1], 3)}


def describe_machine(model: PreTrainedModel | None) -> Figures:
    """With the device and dtype of the model that ran, if one did."""
    cpu = f"{platform.machine()} CPU, {torch.backends.cpu.get_cpu_capability()}"
    return {
        "device": torch.cuda.get_device_name(model.device) if model and model.device.type == "cuda" else cpu,
        "threads": torch.get_num_threads(),
        "dtype": model and str(model.dtype).removeprefix("torch."),
        "attention": model and get_attention_implementation(model.config),
        "torch": torch.__version__,
        "transformers": transformers.__version__,
    }


def plot_speedups(rows: dict[str, Figures], path: Path) -> None:
    median, low, high = np.array([list(row["speedup"].values()) for row in rows.values()]).T
    figure = Figure(figsize=(7, 1.2 + 0.4 * len(rows)), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="times as fast as the rival: the median, with the rounds' range")
    axes.errorbar(median, list(rows), xerr=[median - low, high - median], fmt="o", capsize=3)
    axes.axvline(1, color="grey")
    axes.invert_yaxis()
    axes.xaxis.set_major_formatter("{x:g}")
    figure.savefig(path, dpi=90)
