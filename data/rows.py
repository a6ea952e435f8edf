"""Reads rows of data from files and Hub data sets, each with the place that it came from."""

import math
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from longreach.common.errors import InputError
from longreach.data.tables import Rows, csv_rows, json_rows
from longreach.data.texts import read_text
from longreach.store.names import is_hub_name

TABLE_READERS = {".jsonl": json_rows, ".ndjson": json_rows, ".json": json_rows, ".csv": csv_rows, ".tsv": csv_rows}


class Row(NamedTuple):
    place: str
    values: dict[str, Any]  # by column name in lower case; None if it is empty


def read_rows(source: str, split: str = "train") -> Iterator[Row]:
    """A table's file, the paragraphs of a .txt file, or a Hub data set as OWNER/NAME[:CONFIG]."""
    readers, suffix = TABLE_READERS | {".txt": _paragraphs}, Path(source).suffix.lower()
    if suffix in readers:
        rows = readers[suffix](source, read_text(source))
    elif suffix == ".parquet" or is_hub_name(source):
        rows = _data_set(source, split, is_file=suffix == ".parquet")
    else:
        raise InputError(f"{source} is not a Hub data set, nor a file that ends in {', '.join(readers)} or .parquet")
    for place, row in rows:
        if not isinstance(row, dict):
            raise InputError(f"{source}, {place}: expected an object with named columns")
        values = {name.strip().lower(): None if _is_empty(value) else value for name, value in row.items()}
        if len(values) < len(row):
            raise InputError(f"{source}, {place}: two columns differ only in letter case or spaces")
        yield Row(f"{source}, {place}", values)


def _is_empty(value: Any) -> bool:
    return value in (None, "", []) or (isinstance(value, float) and math.isnan(value))  # pandas' empty cell


def read_corpus(sources: list[str], split: str = "train", column: str = "text") -> list[str]:
    """The documents of each source: a text file, a folder of .txt files, or a column of rows."""
    documents: list[str] = []
    for source in sources:
        if Path(source).is_dir():
            documents += map(read_text, files_in(Path(source), (".txt",)))
        elif is_hub_name(source) or Path(source).suffix.lower() in (*TABLE_READERS, ".parquet"):
            documents += _column(source, split, column)
        else:
            documents.append(read_text(source))
    return documents


def files_in(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """At any depth. It says which others it leaves out, unless they are hidden."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    paths = [path for path in paths if not any(part.startswith(".") for part in path.relative_to(folder).parts)]
    if not (files := [path for path in paths if path.suffix.lower() in suffixes]):
        raise InputError(f"{folder} holds no {', '.join(suffixes)} files")
    if others := sorted(set(paths) - set(files)):
        print(f"Left out of {folder}: {len(others)} of another kind, such as {others[0].name}", file=sys.stderr)
    return files


def _column(source: str, split: str, column: str) -> list[str]:
    texts = []
    for place, values in read_rows(source, split):
        if column.lower() not in values:
            raise InputError(f"{place} has no column {column!r}, only {', '.join(values)}")
        if not isinstance(text := values[column.lower()], str | None):
            raise InputError(f"{place}: {column} must be text, not {type(text).__name__}")
        if text and text.strip():
            texts.append(text)
    if not texts:
        raise InputError(f"{source} has no text in its column {column!r}")
    return texts


def _paragraphs(source: str, text: str) -> Rows:
    paragraphs = (part.lstrip("\n").rstrip() for part in re.split(r"\n\s*\n", text) if part.strip())
    return ((f"paragraph {number}", {"text": part}) for number, part in enumerate(paragraphs, start=1))


def _data_set(source: str, split: str, is_file: bool) -> Rows:
    import datasets  # slow to import, and other files do not need it

    name, _, config = source.partition(":")
    try:
        # Streamed, so that a few rows of a large data set need no large download.
        if is_file:
            rows = datasets.IterableDataset.from_parquet(source)
        else:
            rows = datasets.load_dataset(name, config or None, split=split, streaming=True)
        yield from ((f"row {number}", row) for number, row in enumerate(rows, start=1))
    except (ValueError, OSError) as error:
        raise InputError(f"{source} could not be read: {error}") from error
