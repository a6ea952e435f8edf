"""Sends a model to the Hub in one commit: what it needs to load, its licence and a card, and nothing else."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import validate_repo_id
from transformers.dynamic_module_utils import get_relative_import_files

from longreach.common.errors import InputError
from longreach.convert.export import export
from longreach.convert.hub.model_card import is_unedited, model_card
from longreach.convert.hub.provenance import LICENCE_FILES, card_metadata, without_paths
from longreach.data.texts import read_text
from longreach.store.checkpoints import model_folder
from longreach.store.families import CONCEPT, family_of
from longreach.store.files import read_json
from longreach.store.folders import matching_files
from longreach.store.loading import TEMPLATE_FILES, TOKENIZER_FILES, has_tokenizer, load_tokenizer, read_config
from longreach.store.tensor_files import TensorFiles, check_finite

SETTINGS_FILES = ("config.json", "generation_config.json", *TEMPLATE_FILES)
RESULT_FILES = ("grouping.json", "length.json", "lcm.json")
# What an earlier push left of these would be loaded in place of the new model, or with it.
REPLACED_FILES = ("model.safetensors*", "model-*-of-*.safetensors", *SETTINGS_FILES, *TOKENIZER_FILES)

# Keys under which transformers notes where it loaded a config or a tokenizer from.
PATH_KEYS = ("_name_or_path", "name_or_path", "tokenizer_file", "vocab_file", "merges_file", "special_tokens_map_file")
CARD_FILE = "README.md"
# The error of the Hub's HTTP client, whose package differs between releases.
NetworkError: Any = HfHubHTTPError.__bases__[0]

Files = dict[str, Path | bytes]


class Pushed(NamedTuple):
    url: str
    kept_card: bool  # the repository has one that somebody wrote or edited


@contextmanager
def files_to_push(source: Path, repo: str, results: list[Path]) -> Iterator[Files]:
    """By their names on the Hub. A checkpoint is exported first."""
    try:
        validate_repo_id(repo)
    except HFValidationError as error:
        raise InputError(str(error)) from error
    if not source.is_dir():
        raise InputError(f"{source} is not a folder")
    reports = [read_json(path) for path in [*results, *matching_files(source, RESULT_FILES)]]
    folder = Path(model_folder(str(source)))
    if (family := family_of(read_config(str(folder)))) is None or not family.tag:
        raise InputError(f"{source} is not a model of this package: convert it first")
    with TemporaryDirectory() as scratch:
        if (folder / "trainer_state.json").exists() or not any(folder.glob("modeling_*.py")):
            export(str(folder), folder := Path(scratch, "model"))
        fields = _public_settings(read_config(str(folder)))
        has_template = False
        if family is not CONCEPT or has_tokenizer(str(folder)):  # a codec may keep its tokenizer elsewhere
            has_template = load_tokenizer(str(folder)).chat_template is not None
        paths = matching_files(folder, (*SETTINGS_FILES, *TOKENIZER_FILES, *LICENCE_FILES))
        paths += _weights(folder) + _code(folder, fields["auto_map"])
        files: Files = {path.relative_to(folder).as_posix(): path for path in sorted(paths)}
        for name in {"config.json", "tokenizer_config.json"} & set(files):
            files[name] = json.dumps(_public_settings(read_json(folder / name)), indent=2).encode()
        card = _own_card(source) or model_card(repo, family, fields, has_template, reports)
        yield files | {CARD_FILE: card.encode()}


def _public_settings(fields: dict[str, Any]) -> dict[str, Any]:
    fields = {key: value for key, value in fields.items() if key not in PATH_KEYS}
    if fields.get("provenance"):
        fields["provenance"] = without_paths(fields["provenance"])
    return fields


def push(files: Files, repo: str, private: bool) -> Pushed:
    api = HfApi()
    try:
        repo = api.create_repo(repo, private=private or None, exist_ok=True).repo_id
        info = api.model_info(repo)
        if private and not info.private:
            raise InputError(f"{repo} exists and is public, so nothing was sent: make it private, or give a new name")
        left = {file.rfilename for file in info.siblings or []}
        would_replace_card = CARD_FILE in left and _is_generated(files[CARD_FILE])
        keeps_card = would_replace_card and not _is_generated(_card_on_hub(api, repo))
        left -= set(files)
        if keeps_card:
            files = {name: content for name, content in files.items() if name != CARD_FILE}
        stale = [CommitOperationDelete(name) for name in left if any(fnmatch(name, old) for old in REPLACED_FILES)]
        new = [CommitOperationAdd(name, content) for name, content in files.items()]
        return Pushed(api.create_commit(repo, [*stale, *new], commit_message="Upload the model").commit_url, keeps_card)
    except (NetworkError, RuntimeError) as error:  # a failed upload of a large file is the last
        if isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403):
            raise OSError(
                f"the Hub refused the token for {repo}: run `hf auth login` with one that may write"
            ) from error
        raise OSError(f"the push to {repo} broke off, and is safe to run again: {error}") from error


def _card_on_hub(api: HfApi, repo: str) -> Path:
    return Path(api.hf_hub_download(repo, CARD_FILE, force_download=True))


def _is_generated(card: Path | bytes) -> bool:
    return is_unedited((card if isinstance(card, bytes) else card.read_bytes()).decode(errors="replace"))


def _weights(folder: Path) -> list[Path]:
    tensors = TensorFiles(str(folder))
    shards = [folder / path.name for path in tensors.paths]
    if any(path.suffix != ".safetensors" for path in shards):
        raise InputError(f"{folder} has pickled weights: run `longreach export` on it first")
    check_finite(folder, tensors)
    return shards if shards[0].name == "model.safetensors" else [*shards, folder / "model.safetensors.index.json"]


def _code(folder: Path, auto_map: dict[str, str]) -> list[Path]:
    entries = {folder / f"{target.partition('.')[0]}.py" for target in auto_map.values()}
    return [*entries, *(folder / Path(path).name for entry in entries for path in get_relative_import_files(entry))]


def _own_card(folder: Path) -> str | None:
    """A README without a card's metadata is only somebody's notes."""
    path = folder / CARD_FILE
    if not (path.exists() and card_metadata(path).to_dict()):
        return None
    text = read_text(path)
    return None if is_unedited(text) else text
