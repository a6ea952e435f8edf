"""Writes a folder whole or not at all."""

import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import mkdtemp

from filelock import FileLock, Timeout
from transformers import PreTrainedModel

from longreach.common.errors import InputError
from longreach.store.files import writing
from longreach.store.tensor_files import check_finite

SCRATCH_PREFIX = ".longreach-partial-"
LOCK_FILE = ".lock"
# A folder does not load without these, so they arrive last.
LAST_FILES = ("config.json", "metadata.json")


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yields a folder to fill, whose files go to `path` if no error occurs. `path` must be new or empty."""
    # On the same file system, so that the last step only renames. An existing folder may be a mount point.
    nearest = next(folder for folder in (path.resolve(), *path.resolve().parents) if folder.is_dir())
    _remove_abandoned_scratch(nearest)
    _check_unused(path)
    scratch = Path(mkdtemp(prefix=SCRATCH_PREFIX, dir=nearest))
    try:
        with FileLock(scratch / LOCK_FILE):
            (staged := scratch / "folder").mkdir()
            with writing(path):
                yield staged
            _check_unused(path, own_scratch=scratch.name)
            if path.exists():
                for entry in sorted(staged.iterdir(), key=lambda entry: entry.name in LAST_FILES):
                    entry.rename(path / entry.name)
            else:
                path.resolve().parent.mkdir(parents=True, exist_ok=True)
                staged.rename(path.resolve())
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _check_unused(path: Path, own_scratch: str = "") -> None:
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} already exists: give a new or empty folder")
    # A file system's root has `lost+found`.
    if path.exists() and any(entry.name not in (own_scratch, "lost+found") for entry in path.iterdir()):
        raise InputError(f"{path} already holds files: give a new or empty folder")


def _remove_abandoned_scratch(folder: Path) -> None:
    """What a killed command left. A running one holds its lock."""
    for staged in folder.glob(f"{SCRATCH_PREFIX}*/folder"):
        with suppress(Timeout, OSError):
            with FileLock(staged.parent / LOCK_FILE, blocking=False):
                shutil.rmtree(staged)
            shutil.rmtree(staged.parent)


@contextmanager
def saving(model: PreTrainedModel, folder: Path) -> Iterator[None]:
    """Saves the model while the block runs, since writing weights leaves Python idle."""
    check_finite(model.name_or_path, model.named_parameters())
    with ThreadPoolExecutor(1) as pool:
        # transformers cannot undo what a quantiser did to the tensors on loading.
        is_quantised = hasattr(model.config, "quantization_config")
        saved = pool.submit(model.save_pretrained, folder, save_original_format=not is_quantised)
        try:
            yield
        finally:
            saved.result()


def matching_files(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return [path for pattern in patterns for path in folder.glob(pattern)]
