"""Reads and writes single files, so that a failure names the file and its cause."""

import json
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from longreach.common.errors import InputError


@contextmanager
def reading(path: Path | str) -> Iterator[None]:
    """For a block that only parses this file, so that whatever goes wrong is the file's fault."""
    try:
        yield
    except InputError:
        raise
    except RecursionError as error:
        raise InputError(f"{path} is nested too deeply") from error
    except (ValueError, EOFError, SafetensorError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is damaged or cut short: {error}") from error


def read_json(path: Path) -> Any:
    with reading(path):
        return json.loads(path.read_bytes())


def check_file(path: Path) -> None:
    """That it is whole, if its format can tell."""
    with reading(path):
        if path.suffix == ".json":
            json.loads(path.read_bytes().decode())
        elif path.suffix == ".safetensors":
            safe_open(path, "pt")
        elif path.suffix in (".pt", ".pth"):
            zipfile.ZipFile(path).close()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """A full disk's error has no file name, and safetensors has a class of its own for it."""
    try:
        yield
    except (SafetensorError, OSError) as error:
        if isinstance(error, SafetensorError) or (error.errno and not error.filename):
            raise OSError(f"{path} could not be written: {error}") from error
        raise


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """Yields a path to write, which becomes `path` if no error occurs."""
    partial = path.with_suffix(f".{os.getpid()}.partial")
    try:
        with writing(path):
            yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with whole_file(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")
