"""Writes a model's source code into a model directory as flat files, because remote code cannot have subpackages.

`grouping/prefill.py` is saved as `grouping_prefill.py`, and relative imports are rewritten to match.
"""

import functools
import re
from collections.abc import Iterable
from importlib.util import resolve_name
from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).parents[1]
# False in a model directory, whose files are flat already and are copied by transformers.
IS_INSTALLED_PACKAGE = Path(__file__).name == "bundle.py"
_RELATIVE_IMPORT = re.compile(r"^(\s*from )(\.[\w.]+)(?= import )", re.MULTILINE)


def write_bundle(entry_modules: Iterable[str], output_directory: Path) -> None:
    """Write the top-level `entry_modules`, and every module that they import, to `output_directory`."""
    sources: dict[str, str] = {}
    for entry_module in entry_modules:
        dependencies = _find_dependencies(entry_module)
        sources = {module: _flatten_module(module)[0] for module in dependencies} | sources
        sources[entry_module] = _flatten_module(entry_module)[0] + _format_dependency_list(dependencies)
    for module, source in sources.items():
        (output_directory / f"{_flatten_name(module)}.py").write_text(source, encoding="utf-8")


def _flatten_name(module: str) -> str:
    return module.replace(".", "_")


@functools.cache
def _flatten_module(module: str) -> tuple[str, list[str]]:
    """Return the source of `module` with flat imports, and the modules that it imports directly."""
    parent_package, imported_modules = f"root.{module}".rpartition(".")[0], []

    def rewrite_import(match: re.Match[str]) -> str:
        imported_modules.append(resolve_name(match[2], parent_package).removeprefix("root."))
        return f"{match[1]}.{_flatten_name(imported_modules[-1])}"

    source = (PACKAGE_DIRECTORY / f"{module.replace('.', '/')}.py").read_text(encoding="utf-8")
    return _RELATIVE_IMPORT.sub(rewrite_import, source), imported_modules


def _find_dependencies(entry_module: str) -> list[str]:
    modules = [entry_module]
    for module in modules:
        modules += sorted(set(_flatten_module(module)[1]) - set(modules))
    return sorted(modules[1:])


def _format_dependency_list(modules: list[str]) -> str:
    imports = "".join(f"    from .{_flatten_name(module)} import __doc__\n" for module in modules)
    return f"\n\nif False:  # transformers 5.6 copies only the files that this one imports directly\n{imports}"
