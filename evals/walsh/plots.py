"""Draws the results of `evals.length`."""

import math
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor
from transformers import PreTrainedModel

from longreach.evals.walsh.recall import DEPTHS


def _tasks(reports: dict[str, dict[str, Any]]) -> list[str]:
    return list(next(iter(reports.values()))["by_length"][0]["recall"])


def plot_lengths(reports: dict[str, dict[str, Any]], path: Path) -> None:
    figure, tasks = Figure(figsize=(13, 7), layout="constrained"), _tasks(reports)
    plots = 2 + len(tasks)
    by_length, by_position, *recalls = (figure.add_subplot(2, math.ceil(plots / 2), n + 1) for n in range(plots))
    for name, report in reports.items():
        rows, buckets = report["by_length"], report["by_position"]
        lengths = [row["length"] for row in rows]
        by_length.plot(lengths, [row["perplexity"] for row in rows], "o-", label=name)
        by_position.plot([bucket["stop"] for bucket in buckets], [bucket["perplexity"] for bucket in buckets], "o-")
        for axes, task in zip(recalls, tasks, strict=True):
            axes.plot(lengths, [row["recall"][task] for row in rows], "o-")
            axes.set(title=f"Recall: {task}", xlabel="tokens", ylim=(-0.03, 1.03))
    by_length.set(title="Perplexity by length", xlabel="tokens", yscale="log")
    by_position.set(title="Perplexity by position", xlabel="up to position", yscale="log")
    for axes in figure.axes:
        axes.set_xscale("log", base=2)
    by_length.legend()
    figure.savefig(path, dpi=90)


def plot_passkeys(reports: dict[str, dict[str, Any]], path: Path) -> None:
    """Recall by length and depth, for each model and task."""
    tasks = _tasks(reports)
    figure = Figure(figsize=(3.4 * len(tasks), 3 * len(reports)), layout="constrained")
    grid = figure.subplots(len(reports), len(tasks), squeeze=False)
    for axes, (name, task) in zip(grid.flat, product(reports, tasks), strict=True):
        rows = reports[name]["by_length"]
        recalls = [[cell["recall"] if cell else np.nan for cell in row[task]] for row in rows]
        image = axes.imshow(np.transpose(recalls), vmin=0, vmax=1)
        axes.set_xticks(range(len(rows)), [row["length"] for row in rows])
        axes.set_yticks(range(len(DEPTHS)), DEPTHS)
        axes.set(title=f"{name}: {task}", xlabel="tokens", ylabel="depth of the key")
    figure.colorbar(image, label="recall")
    figure.savefig(path, dpi=90)


@torch.no_grad()
def plot_attention(model: PreTrainedModel, input_ids: Tensor, path: Path, most: int = 4) -> None:
    """The log attention weights of the first heads, in layers from first to last."""
    backend = model.config._attn_implementation
    model.set_attn_implementation("eager")
    weights = model(input_ids[None].to(model.device), output_attentions=True).attentions
    model.set_attn_implementation(backend)
    layers = torch.linspace(0, len(weights) - 1, min(most, len(weights))).round().long().tolist()
    heads = min(most, weights[0].shape[1])
    figure = Figure(figsize=(2.2 * heads, 2.2 * len(layers)), layout="constrained")
    for row, layer in zip(figure.subplots(len(layers), heads, squeeze=False), layers, strict=True):
        for head, axes in enumerate(row):
            axes.imshow(weights[layer][0, head].float().log10().cpu().numpy(), vmin=-4, vmax=0)
            axes.set(title=f"layer {layer}, head {head}", xticks=[], yticks=[])
    figure.savefig(path, dpi=90)
