"""Hugging Face remote-code models that make long text cheap."""

from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    """`longreach.compress` is imported when it is first used, so that `--help` needs no torch."""
    if name != "compress":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module("longreach.convert.compress").compress
