"""Finds where a model came from: its base, that base's licence, and how it was trained. No local path is kept.

`merger/books` may be a folder or a Hub name, and only the command that read it knew which. So that command lists the
Hub names, and anything else counts as a path.
"""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PureWindowsPath
from typing import Any

from huggingface_hub import CardData, ModelCard
from transformers import PreTrainedConfig
from transformers.utils import cached_file, has_file
from yaml import YAMLError

from longreach.common.errors import InputError
from longreach.store.checkpoints import RECIPE_FILE, model_folder, run_inputs
from longreach.store.families import TRAINED_TYPE
from longreach.store.files import read_json, reading
from longreach.store.loading import read_config
from longreach.store.names import is_hub_name

LICENCE_FIELDS = ("license", "license_name", "license_link")
LICENCE_FILES = ("LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE")
NEW_MODEL_OPTIONS = (
    *("vocab_size", "width", "layers", "heads"),
    *("max_positions", "position_gain", "start", "predictor", "dropout"),
)


def record_provenance(config: PreTrainedConfig, source: str, folder: Path) -> None:
    """Sets `config.provenance`, and copies the source's licence files to `folder`."""
    config.provenance = _trace(source, folder) or None
    if (base := getattr(config, "group_base_model", None)) and not is_hub_name(base):
        config.group_base_model = None


def _trace(source: str, folder: Path) -> dict[str, Any]:
    source = model_folder(source)
    fields, run = read_config(source), Path(source).parent
    facts = dict(fields.get("provenance") or {})
    if fields.get("model_type") == TRAINED_TYPE:
        facts = _trace(fields["base_model"], folder) | {"training": fields["training"]}
    elif is_hub_name(source):
        facts["base_model"] = source
    elif Path(source, "trainer_state.json").exists() and (run / RECIPE_FILE).exists():
        facts |= {"training": _used_options(read_json(run / RECIPE_FILE)), "hub_names": run_inputs(run)["hub_names"]}
    with ThreadPoolExecutor() as pool:  # on the Hub each is a request
        readme, *licences = pool.map(
            lambda name: cached_file(source, name) if has_file(source, name) else None, ("README.md", *LICENCE_FILES)
        )
    if readme:
        metadata = card_metadata(Path(readme))
        facts |= {name: value for name in LICENCE_FIELDS if (value := metadata.get(name))}
    for path in filter(None, licences):
        shutil.copyfile(path, folder / Path(path).name)
    return without_paths(facts)


def _used_options(recipe: dict[str, Any]) -> dict[str, Any]:
    """A run that starts from a model ignores the options that describe a new one."""
    unused = NEW_MODEL_OPTIONS if recipe.get("init") else ()
    return {name: value for name, value in recipe.items() if name not in unused}


def card_metadata(path: Path) -> CardData:
    with reading(path):
        text = path.read_text("utf-8-sig")
    try:
        return ModelCard(text, ignore_metadata_errors=True).data
    except (YAMLError, ValueError) as error:
        raise InputError(f"{path} has metadata that is not valid YAML: {error}") from error


def without_paths(facts: dict[str, Any]) -> dict[str, Any]:
    """Provenance with each path among its training settings cut to its last part."""

    def public(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(public, value))
        return last_part(value) if isinstance(value, str) and value not in facts.get("hub_names", []) else value

    if "training" not in facts:
        return facts
    return facts | {"training": {name: public(value) for name, value in facts["training"].items() if value is not None}}


def last_part(path: str) -> str:
    return PureWindowsPath(path).name  # which knows both separators
