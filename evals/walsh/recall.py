"""Recall of five digits from far back, in wordings that training never uses, after RULER (arXiv 2404.06654)."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from longreach.data.passkey import USUAL_WORDING, Passkey, draw_passkey

DEPTHS = (0.0, 0.25, 0.5, 0.75, 1.0)
BATCH_TOKENS = 8192
KEYS = 4
FRAMES = (
    *("The {} ticket bears the number", "The code for the {} is", "Our {} was listed as item", "My {} permit reads"),
    *("The {} has serial", "To reach the {}, dial", "Her {} account stands at", "The magic number of the {} is:"),
    *("They stamped the {} with", "A tag on the {} said", "Invoice for one {}:", "His {} came in lot"),
)
SUBJECTS = (
    *("ferry", "garden", "piano", "engine", "harbour", "school", "lamp", "bridge", "farm", "clock", "museum", "horse"),
    *("kitchen", "tower", "market", "boat", "camera", "library", "mill", "station", "coat", "bank", "island", "van"),
)


def _wordings(generator: np.random.Generator, keys: int, frames: int) -> list[str]:
    chosen = np.resize(generator.choice(FRAMES, frames, replace=False), keys)
    return list(map(str.format, chosen, generator.choice(SUBJECTS, keys, replace=False)))


# The wordings of a trial's keys. The first is asked for.
TASKS: dict[str, Callable[[np.random.Generator], list[str]]] = {
    "one_key": lambda generator: _wordings(generator, keys=1, frames=1),
    "four_keys": lambda generator: _wordings(generator, keys=KEYS, frames=KEYS),
    "decoys": lambda generator: _wordings(generator, keys=KEYS, frames=1),
    "passkey": lambda _: [USUAL_WORDING],
}


@torch.no_grad()
def measure_recall(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    corpus: Tensor,
    task: str,
    length: int,
    depth: float,
    trials: int,
) -> dict[str, Any] | None:
    """At depth 0 the key opens the text, and at depth 1 the question follows it at once. None if there is no room."""
    generator = np.random.default_rng([length, round(100 * depth)])
    texts, answers, distances = [], [], []
    for _ in range(trials):
        asked, *others = (draw_passkey(tokenizer, generator, wording) for wording in TASKS[task](generator))
        ending = asked.question + asked.answer
        if (filler := length - len(ending) - sum(len(key.statement) for key in (asked, *others))) < 0:
            return None
        start = generator.integers(len(corpus) - filler)
        before, after = _around_key(corpus[start : start + filler].tolist(), others, depth, generator)
        texts.append(before + asked.statement + after + ending)
        answers.append(asked.answer)
        distances.append(len(after) + len(asked.question))

    # A greedy reply starts with the answer if each of its tokens is the likeliest in turn, so one pass tells.
    guesses, longest = [], max(map(len, answers))
    for batch in torch.tensor(texts, device=model.device).split(max(BATCH_TOKENS // length, 1)):
        guesses.append(model(batch[:, :-1], use_cache=False, logits_to_keep=longest).logits.argmax(-1))
    pairs = zip(torch.cat(guesses).tolist(), answers, strict=True)
    right = sum(guess[-len(answer) :] == answer for guess, answer in pairs)
    return {"depth": depth, "distance": min(distances), "recall": right / trials}


def _around_key(
    text: list[int], others: list[Passkey], depth: float, generator: np.random.Generator
) -> tuple[list[int], list[int]]:
    """What stands before and after the key that is asked for, with the other keys anywhere."""
    parts = [[token] for token in text]
    for key in others:
        parts.insert(generator.integers(len(parts) + 1), key.statement)
    cut = round(depth * len(parts))
    return [token for part in parts[:cut] for token in part], [token for part in parts[cut:] for token in part]


def mean_recall(cells: list[dict[str, Any] | None], training_length: int) -> float | None:
    """Over the depths at which the key is beyond the training length, or over all if it is at none."""
    fitting = [cell for cell in cells if cell]
    counted = [cell for cell in fitting if cell["distance"] >= training_length] or fitting
    return round(sum(cell["recall"] for cell in counted) / len(counted), 3) if counted else None
