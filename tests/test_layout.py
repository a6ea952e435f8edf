"""Imports run in one direction, as docs/architecture.md specifies, and a saved model's code is flat."""

import re

import pytest
from samples import ROOT

from longreach.configuration_grouped_qwen3 import GroupedQwen3Config

LAYERS = ["store", "data", "convert", "train", "serve", "evals", "cli"]
EXPORTED_PACKAGES = ["common", "grouping", "lcm"]


def read_sources(paths):
    return "".join(path.read_text("utf-8") for path in paths)


@pytest.mark.parametrize("layer", LAYERS)
def test_package_imports_only_lower_layers(layer):
    imported = set(re.findall(r"(?:from|import) longreach\.(\w+)", read_sources((ROOT / layer).rglob("*.py"))))
    assert layer in imported
    assert not imported & set(LAYERS[LAYERS.index(layer) + 1 :])


def test_exported_files_use_only_relative_imports():
    paths = [*ROOT.glob("[a-z]*.py"), *(path for name in EXPORTED_PACKAGES for path in (ROOT / name).rglob("*.py"))]
    assert not re.findall(r"^\s*(?:from|import) longreach.*", read_sources(paths), re.MULTILINE)


def test_root_contains_only_model_and_configuration_files():
    names = {path.stem for path in ROOT.glob("[a-z]*.py")}
    assert {"modeling_walsh", "modeling_grouped_qwen3", "configuration_grouped_qwen3"} <= names
    assert all(name.startswith(("modeling_", "configuration_")) for name in names)


def test_saved_code_imports_only_saved_siblings(tmp_path):
    GroupedQwen3Config().save_pretrained(tmp_path)
    saved_modules = {path.stem for path in tmp_path.glob("*.py")}
    imported = set(re.findall(r"^\s*from \.(\S*) import", read_sources(tmp_path.glob("*.py")), re.MULTILINE))
    assert imported == saved_modules - {"modeling_grouped_qwen3"}
    assert not any(name.startswith("lcm") for name in saved_modules)
