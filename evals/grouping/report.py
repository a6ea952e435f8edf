"""Draws each task's cases, has them measured, and sums up all that a folder of results holds, as JSON and a plot."""

import statistics
from itertools import compress
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from longreach.common.errors import InputError
from longreach.data.library import Library
from longreach.data.scores import estimate
from longreach.data.tasks import Draw
from longreach.evals.grouping.methods import Readers
from longreach.evals.grouping.run import SECONDS_FILE, Record, TaskRun
from longreach.evals.grouping.tasks import TASKS
from longreach.store.files import read_json, write_json

MODELS_FILE = "models.json"
PLOT_COLUMNS = 4

Report = dict[str, dict[str, dict[str, Any]]]  # by task, method and figure


def report_grouping(
    readers: Readers,
    libraries: dict[str, Library],
    tasks: list[str],
    methods: list[str],
    out: Path,
    *,
    cases: int,
    tokens: int | None,
    timed_cases: int,
    seed: int,
    per_document: int,
    reply_tokens: int | None,
    measures: dict[str, Any],
) -> Report:
    """`libraries` holds the rows of each option that names data. `measures` overrules `by_score` and `by_loss`."""
    runs = []
    for name in tasks:  # all are drawn first, so that data which does not suit a task fails at once
        task = TASKS[name]
        task = task._replace(reply_tokens=reply_tokens or task.reply_tokens, **measures)
        length = (tokens or task.tokens) if task.tokens or task.shares_documents else 0
        turns = per_document if task.shares_documents else 1
        draws = (
            Draw(libraries[task.data], Random(f"{name} {seed} {number // turns}"), length, True, seed, number, turns)
            for number in range(cases)
        )
        folder = out / "replies" / (f"{name}-{length}" if length else name)
        runs.append(TaskRun(readers, task, [task.build(draw) for draw in draws], folder))
    for run in runs:
        run.check_earlier_replies()
    _claim_folder(out, readers)
    for run in runs:
        run.folder.mkdir(parents=True, exist_ok=True)
        for method in methods:
            run.measure(method)
        if timed_cases:
            run.time_first_tokens(methods, timed_cases)

    report = {folder.name: _summarise(folder) for folder in sorted((out / "replies").iterdir()) if folder.is_dir()}
    write_json(out / "grouping.json", report)
    _plot(report, out / "grouping.png")
    return report


def _claim_folder(out: Path, readers: Readers) -> None:
    """A folder holds the replies of one set of models."""
    path, digests = out / MODELS_FILE, readers.digests()
    earlier = read_json(path) if path.exists() else {}
    is_other_model = any(earlier.get(name, digest) != digest for name, digest in digests.items())
    if is_other_model or (not earlier and (out / "replies").exists()):
        raise InputError(f"{out} holds replies of another model, or under other settings: give a new folder")
    out.mkdir(parents=True, exist_ok=True)
    write_json(path, earlier | digests)


def _share_kept(method: np.ndarray, stock: np.ndarray, none: np.ndarray) -> np.ndarray:
    return (method - none) / (stock - none)


def _summarise(folder: Path) -> dict[str, dict[str, Any]]:
    files = {path.name: read_json(path) for path in sorted(folder.glob("*.json"))}
    seconds = files.pop(SECONDS_FILE, {})
    results: dict[str, list[Record]] = {name.removesuffix(".json"): records for name, records in files.items()}

    def column(method: str, figure: str) -> list[float]:
        return [record[figure] for record in results[method]]

    def has(figure: str, *methods: str) -> bool:
        return all(method in results and all(figure in record for record in results[method]) for method in methods)

    summary = {}
    for method, records in results.items():
        figures: dict[str, Any] = {"cases": len(records)}
        summary[method] = figures
        if method == "drift":
            figures["kl_per_token"] = estimate(np.divide, column(method, "nats"), column(method, "reply_tokens"))
            continue
        figures["median_ratio"] = round(statistics.median(r["tokens"] / r["positions"] for r in records), 2)
        if has("dropped", method):
            figures["share_dropped"] = round(sum(column(method, "dropped")) / sum(column(method, "tokens")), 3)
        if has("score", method):
            figures["score"] = estimate(np.positive, column(method, "score"))
            figures["mean_reply_tokens"] = round(statistics.mean(len(record["reply_ids"]) for record in records), 1)
        if method != "stock" and has("score", method, "stock"):
            figures["score_over_stock"] = estimate(np.divide, column(method, "score"), column("stock", "score"))
        for figure in ("score", "loss"):
            if has(figure, *(names := (method, "stock", "none"))):
                columns = [column(name, figure) for name in names]
                figures[f"kept_by_{figure}"] = estimate(_share_kept, *columns)
                is_late = [record.get("is_late") for record in records]
                if all(late := [list(compress(values, is_late)) for values in columns]):
                    figures[f"late_kept_by_{figure}"] = estimate(_share_kept, *late)
        if method in seconds:
            figures["first_token_speedup"] = round(sum(seconds["stock"]) / sum(seconds[method]), 2)
    return summary


def _plot(report: Report, path: Path) -> None:
    timed = {
        task: {
            method: figures for method, figures in methods.items() if {"first_token_speedup", "score"} <= set(figures)
        }
        for task, methods in report.items()
    }
    if not (timed := {task: methods for task, methods in timed.items() if methods}):
        return
    columns = min(len(timed), PLOT_COLUMNS)
    rows = -(-len(timed) // columns)
    figure = Figure(figsize=(5.5 * columns, 3.8 * rows), layout="constrained")
    for number, (task, methods) in enumerate(timed.items(), start=1):
        axes = figure.add_subplot(rows, columns, number, title=task, xscale="log", xlabel="first token, times sooner")
        for name in dict.fromkeys(method.partition("@")[0] for method in methods):
            points = [figures for method, figures in methods.items() if method.partition("@")[0] == name]
            speedup, value, low, high = np.array(
                sorted([p["first_token_speedup"], *p["score"].values()] for p in points)
            ).T
            axes.errorbar(speedup, value, [value - low, high - value], fmt="o-", capsize=2, label=name)
        axes.set(ylabel="score, with its 95% interval", ylim=(0, None))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.legend()
    figure.savefig(path, dpi=90)
