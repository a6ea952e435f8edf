"""Lists the files of a directory that may go into a prompt, with the reason for each entry that may not."""

import codecs
import io
import os
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

from dulwich.config import StackedConfig
from dulwich.ignore import IgnoreFilter, Pattern, default_user_ignore_filter_path, read_ignore_patterns

# These are skipped even where no .gitignore lists them, as in an unpacked archive.
DEFAULT_EXCLUDES = {
    "hidden": ".*",
    "an Office lock file": "~$*",
    "generated": "node_modules __pycache__ site-packages *.min.js *.min.css *.js.map *.css.map *.lock "
    "package-lock.json pnpm-lock.yaml",
    "may contain credentials": "*.pem *.key *.ppk *.env *.tfvars *.tfstate id_rsa* id_dsa* id_ecdsa* id_ed25519* "
    "credentials.json secrets.json secrets.toml secrets.yaml secrets.yml",
}


class DirectoryEntry(NamedTuple):
    path: Path
    skip_reason: str | None = None


class _IgnoreFile(NamedTuple):
    directory: Path  # resolved; the patterns are relative to it
    patterns: list[Pattern]


def walk_directory(root: Path) -> Iterator[DirectoryEntry]:
    """Yield every file and every skipped directory below `root`, sorted by path. Symbolic links are followed."""
    return _walk(root, root.resolve(), visited_directories=set())


def _walk(directory: Path, resolved_root: Path, visited_directories: set[Path]) -> Iterator[DirectoryEntry]:
    resolved_directory = directory.resolve()
    visited_directories.add(resolved_directory)
    ignore_files = _load_ignore_files(resolved_directory)
    for path in sorted(directory.iterdir()):
        skip_reason = _get_exclude_reason(resolved_directory / path.name, ignore_files)
        if not skip_reason and path.is_symlink():
            skip_reason = _get_link_skip_reason(path, resolved_root)
        if skip_reason or path.is_file():
            yield DirectoryEntry(path, skip_reason)
        elif not path.is_dir():
            yield DirectoryEntry(path, "not a regular file")
        elif path.resolve() in visited_directories:
            yield DirectoryEntry(path, "a link to a directory that is already included")
        else:
            yield from _walk(path, resolved_root, visited_directories)


def _get_link_skip_reason(link: Path, resolved_root: Path) -> str | None:
    """Apply the exclusions to the link's target, so that a link does not expose an excluded file."""
    if not link.exists():
        return "a broken link"
    target = link.resolve()
    if resolved_root.is_relative_to(target):
        return "a link to a parent directory"
    for path in (target, *target.parents):
        if not resolved_root.is_relative_to(path) and (
            reason := _get_exclude_reason(path, _load_ignore_files(path.parent))
        ):
            return f"a link whose target is excluded: {reason}"
    if target.is_dir() and target.is_relative_to(resolved_root):
        return "a link to a directory that is already included"
    return None


def _get_exclude_reason(path: Path, ignore_files: list[_IgnoreFile]) -> str | None:
    for reason, patterns in DEFAULT_EXCLUDES.items():
        if any(fnmatch(path.name, pattern) for pattern in patterns.split()):
            return reason
    is_directory = path.is_dir()
    for ignore_file in ignore_files:
        relative_name = os.fsencode(path.relative_to(ignore_file.directory).as_posix())
        # Only the entry itself is matched, not its parents, so an ignored directory can be read by naming it.
        for pattern in reversed(ignore_file.patterns):
            if pattern.matches(relative_name, is_directory):
                return "ignored by git" if pattern.is_exclude else None
    return None


def _load_ignore_files(directory: Path) -> list[_IgnoreFile]:
    """Return the ignore files that apply to the entries of the resolved `directory`, highest precedence first."""
    locations = []
    for base_directory in (directory, *directory.parents):
        locations.append((base_directory, base_directory / ".gitignore"))
        if (base_directory / ".git").exists():
            user_ignore_path = Path(default_user_ignore_filter_path(StackedConfig.default())).expanduser()
            locations += [(base_directory, base_directory / ".git/info/exclude"), (base_directory, user_ignore_path)]
            break
    return [_IgnoreFile(base_directory, _read_patterns(path)) for base_directory, path in locations if path.is_file()]


def _read_patterns(path: Path) -> list[Pattern]:
    return IgnoreFilter(read_ignore_patterns(io.BytesIO(path.read_bytes().removeprefix(codecs.BOM_UTF8)))).patterns
