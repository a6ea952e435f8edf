"""The folder of a run that can be resumed: one command works in it at a time, always on the same inputs."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from longreach.common.errors import InputError
from longreach.store.checkpoints import INPUTS_FILE, RECIPE_FILE, last_checkpoint, run_inputs
from longreach.store.files import check_file, read_json, write_json
from longreach.store.folders import LOCK_FILE
from longreach.store.names import is_hub_name

STAGING_FOLDER = ".saving"
# Trainer would go on without these, to other weights. Their endings depend on the launcher.
RESUMED_FILES = ("optimizer", "scheduler", "rng_state")


@dataclass
class Run:
    recipe: Any  # a dataclass of the options that decide the result
    out: Path
    checkpoint: Path | None  # to resume from
    digests: dict[str, str] = field(default_factory=dict)

    def note_input(self, option: str, digest: str) -> None:
        """`digest` is of what that option of the recipe names."""
        if run_inputs(self.out)["digests"].get(option, digest) != digest:
            names = " ".join(_as_list(getattr(self.recipe, option)))
            raise InputError(f"{names} has changed since {self.out} was begun: put it back, or give a new folder")
        self.digests[option] = digest

    def note_corpus(self, documents: list[str]) -> None:
        digest = hashlib.sha256()
        for document in documents:
            digest.update(document.encode(errors="replace") + b"\0")
        self.note_input("data", digest.hexdigest())

    def save_settings(self) -> None:
        if not (self.out / RECIPE_FILE).exists():
            write_json(self.out / RECIPE_FILE, asdict(self.recipe))
        if not (self.out / INPUTS_FILE).exists():
            values = (value for values in asdict(self.recipe).values() for value in _as_list(values))
            hub_names = [value for value in values if isinstance(value, str) and is_hub_name(value)]
            write_json(self.out / INPUTS_FILE, {"digests": self.digests, "hub_names": hub_names})

    def check_checkpoint(self) -> None:
        if self.checkpoint is None:
            return
        for stem in RESUMED_FILES:
            if not any(self.checkpoint.glob(f"{stem}*")):
                raise InputError(f"{self.checkpoint} lacks its {stem} file, so the run cannot go on as it would have")
        for path in self.checkpoint.glob("[!.]*"):
            check_file(path)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


@contextmanager
def open_run(recipe: Any, out: Path, resume: bool) -> Iterator[Run]:
    with ExitStack() as stack:
        if os.environ.get("RANK", "0") == "0":  # a launcher's other processes belong to the same run
            stack.enter_context(_locked(out))
        yield Run(recipe, out, _checkpoint_to_resume(recipe, out, resume))


@contextmanager
def _locked(out: Path) -> Iterator[None]:
    is_new, lock = not out.exists(), FileLock(out / LOCK_FILE, blocking=False)
    out.mkdir(parents=True, exist_ok=True)
    try:
        lock.acquire()
    except Timeout as error:
        raise InputError(f"another command is working in {out}: wait for it, or give a new folder") from error
    try:
        yield
    finally:
        with suppress(OSError):
            (out / LOCK_FILE).unlink()
            if is_new:
                out.rmdir()  # if nothing came of the run
        lock.release()


def _checkpoint_to_resume(recipe: Any, out: Path, resume: bool) -> Path | None:
    if not out.exists() or all(path.name in (STAGING_FOLDER, LOCK_FILE, "lost+found") for path in out.iterdir()):
        return None
    if not (resume and (out / RECIPE_FILE).exists()):
        raise InputError(f"{out} already holds files: give a new folder, or --resume if it is this run's")
    saved = read_json(out / RECIPE_FILE)
    if changed := [name for name, value in asdict(recipe).items() if saved.get(name) != value]:
        raise InputError(f"{out} was made with {changed[0]} {saved.get(changed[0])}: resume with the same options")
    return last_checkpoint(out)
