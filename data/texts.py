"""Reads text files."""

from pathlib import Path

from longreach.common.errors import InputError


class EmptyFileError(InputError):
    """The file contains no text."""


class UnsupportedFormatError(InputError):
    """The file is neither UTF-8 text nor in a supported document format."""


def read_text(path: Path | str, limit: int | None = None) -> str:
    """Return the text of a UTF-8 file, without a BOM and with "\\n" line endings.

    The `path` "-" is standard input. `limit` is the maximum number of characters.
    """
    is_stdin = str(path) == "-"
    name = "standard input" if is_stdin else path
    encoding_error = UnsupportedFormatError(f"{name} is binary, or text in another encoding: save it as UTF-8 text")
    try:
        with open(0 if is_stdin else path, encoding="utf-8-sig", closefd=not is_stdin) as file:
            text = file.read(limit and limit + 1)
    except UnicodeDecodeError as error:
        raise encoding_error from error
    if "\0" in text:
        raise encoding_error
    if limit and len(text) > limit:
        raise InputError(f"{name} is over the limit of {limit:,} characters")
    if not text.strip():
        raise EmptyFileError(f"{name} is empty")
    return text
