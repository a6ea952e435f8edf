"""The metadata of prepared data, which is written last and so marks a folder as whole."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from longreach.common.configuration import FORMAT_VERSION, check_format_version
from longreach.common.errors import InputError
from longreach.store.files import read_json, write_json

METADATA_FILE = "metadata.json"


def write_metadata(folder: Path, family: str, metadata: dict[str, Any]) -> None:
    write_json(folder / METADATA_FILE, {"format_version": FORMAT_VERSION, "family": family} | metadata)


def read_metadata(folder: Path, family: str) -> dict[str, Any]:
    if not is_prepared(folder):
        raise InputError(f"{folder} is not prepared data, or is unfinished: see `longreach prepare {family} --help`")
    metadata = read_json(folder / METADATA_FILE)
    check_format_version(metadata["format_version"], folder)
    if metadata.get("family") != family:
        raise InputError(f"{folder} was not made by `longreach prepare {family}`")
    return metadata


def is_prepared(folder: Path) -> bool:
    return (folder / METADATA_FILE).exists()


def data_digest(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(2**24):
                digest.update(block)
    return digest.hexdigest()
