"""Parses JSON and CSV as people really save them, into rows with the place that each came from.

These do not go through `datasets`, which cannot name a bad line, and reads "007" or a date as a number.
"""

import csv
import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from longreach.common.errors import InputError

CSV_DELIMITERS = ",;\t"
MAX_CSV_FIELD = 2**31 - 1
SAMPLED_RECORDS = 20
MAX_COLUMN_NAME = 60
# The keys under which a JSON object may hold the rows, beside other keys such as a version.
WRAPPING_KEYS = ("data", "rows", "examples", "items", "records", "instances")
CONVERSATION_KEYS = ("messages", "conversations", "conversation")

Rows = Iterator[tuple[str, Any]]
Record = tuple[int, list[str]]  # of a CSV file: the line that it starts on, and its fields


def json_rows(source: str, text: str) -> Rows:
    """A list, an object that wraps one, or an object on each line. Each form often goes by the others' names."""
    lines = [(number, line) for number, line in enumerate(text.split("\n"), start=1) if line.strip()]
    first = lines[0][1].strip()
    if len(lines) > 1 and first.startswith("{") and first.endswith("}"):
        return ((f"line {number}", parse_json(source, line, number)) for number, line in lines)
    whole = parse_json(source, text)
    if (rows := _unwrap(whole)) is None:
        return iter([(f"line {lines[0][0]}", whole)])
    return ((f"row {number}", row) for number, row in enumerate(rows, start=1))


def _unwrap(whole: Any) -> list[Any] | None:
    if not isinstance(whole, dict):
        return whole if isinstance(whole, list) else None
    for key, rows in whole.items():
        is_wrapper = key.lower() in WRAPPING_KEYS or (len(whole) == 1 and key.lower() not in CONVERSATION_KEYS)
        others = (value for other, value in whole.items() if other != key)
        if is_wrapper and _is_rows(rows) and not any(map(_is_rows, others)):
            return rows
    return None


def _is_rows(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def parse_json(source: str, text: str, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{source}, line {first_line + error.lineno - 1}: not valid JSON ({error.msg})") from error
    except RecursionError as error:
        raise InputError(f"{source}, line {first_line}: the JSON is nested too deeply") from error
    except ValueError as error:  # a number of thousands of digits
        raise InputError(f"{source}, line {first_line}: {error}") from error


def csv_rows(source: str, text: str) -> Rows:
    csv.field_size_limit(MAX_CSV_FIELD)  # a field may be a whole document
    if stated := re.match(rf'"?sep=([{CSV_DELIMITERS}|])"?[,;]*(?=\n)', text):  # a line for Excel
        text, delimiters = text[stated.end() :], stated[1]
    else:
        delimiters = CSV_DELIMITERS
    delimiter = max(delimiters, key=lambda delimiter: _fit(_sample(text, delimiter)))
    sample = _sample(text, delimiter)
    header_line, names = sample[0] if sample else (0, [])
    # Spaces after a delimiter are the text's own, unless the header has them too.
    is_spaced = len(names) > 1 and all(name.startswith(" ") for name in names[1:])

    header: list[str] = []
    for line, fields in _records(source, text, delimiter, is_spaced):
        if line == header_line:
            header = [name.strip() or f"column {number}" for number, name in enumerate(fields, start=1)]
            if len(set(header)) < len(header):
                raise InputError(f"{source}, line {line}: two columns have the same name")
        elif header and len(fields) != len(header):
            raise InputError(f"{source}, line {line}: {len(fields)} fields, but the header has {len(header)}")
        elif header:
            yield f"line {line}", dict(zip(header, fields, strict=True))


def _records(source: str, text: str, delimiter: str, is_spaced: bool = False) -> Iterator[Record]:
    """Those that are not blank."""
    reader, line = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=is_spaced, strict=True), 1
    try:
        for fields in reader:
            if "".join(fields).strip():
                yield line, fields
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{source}, line {line}: {error}") from error


def _sample(text: str, delimiter: str) -> list[Record]:
    """The header and the first records after it, if the file has this delimiter."""
    records: list[Record] = []
    with suppress(InputError):
        records.extend(islice(_records("", text, delimiter), SAMPLED_RECORDS))
    return records[1:] if len(records) > 2 and _is_title(records[0], records[1]) else records


def _is_title(first: Record, second: Record) -> bool:
    """A spreadsheet's title has fewer cells than the header, and is a phrase or stands a blank line above it."""
    cells, names = ([field for field in fields if field.strip()] for _, fields in (first, second))
    stands_apart, is_phrase = second[0] > first[0] + 1, " " in first[1][0].strip()
    could_be_header = all(len(name) <= MAX_COLUMN_NAME and "\n" not in name for name in names)
    return bool(first[1][0].strip()) and len(cells) < len(names) and could_be_header and (stands_apart or is_phrase)


def _fit(sample: list[Record]) -> tuple[bool, bool, int]:
    """The right delimiter gives several columns, and as many in each record."""
    widths = [len(fields) for _, fields in sample] or [0]
    return widths[0] > 1, len(set(widths)) == 1, widths[0]
