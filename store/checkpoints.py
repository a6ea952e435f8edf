"""Finds a training run's checkpoints."""

import re
from pathlib import Path
from typing import Any

from longreach.store.files import read_json

RECIPE_FILE, INPUTS_FILE = "recipe.json", "inputs.json"


def trainer_state(checkpoint: Path) -> dict[str, Any]:
    return read_json(checkpoint / "trainer_state.json")


def run_inputs(run: Path) -> dict[str, Any]:
    """The digest of each input that a run read, and which of its options were Hub names. Format 1 kept neither."""
    return read_json(run / INPUTS_FILE) if (run / INPUTS_FILE).exists() else {"digests": {}, "hub_names": []}


def checkpoints(run: Path) -> dict[int, Path]:
    """By step, in order."""
    found = (re.fullmatch(r"checkpoint-(\d+)", path.name) for path in run.glob("checkpoint-*"))
    return dict(sorted((int(name[1]), run / name[0]) for name in found if name))


def last_checkpoint(run: Path) -> Path | None:
    return next(reversed(checkpoints(run).values()), None)


def model_folder(source: str) -> str:
    """A training run stands for its best checkpoint if it keeps one, and otherwise for its last."""
    if (last := last_checkpoint(Path(source))) is None:
        return source
    return str(checkpoints(Path(source)).get(trainer_state(last)["best_global_step"], last))
