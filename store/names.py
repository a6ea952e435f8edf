"""Tells a Hub name from a path. Ask when the source is read: later, or from another folder, the answer may differ."""

from pathlib import Path


def is_hub_name(source: str) -> bool:
    """OWNER/NAME, unless that is a path."""
    path = Path(source)
    is_path = path.exists() or path.suffix.lower() == ".txt" or source.startswith((".", "/"))
    return source.count("/") == 1 and not is_path
