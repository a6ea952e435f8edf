"""Loads the parts of a model from a folder or a Hub name, strictly, and without running its code."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import GatedRepoError
from jinja2 import TemplateError
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import has_file

from longreach.common.errors import InputError
from longreach.store.files import check_file

TOKENIZER_MAIN_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")
TOKENIZER_FILES = (*TOKENIZER_MAIN_FILES, "special_tokens_map.json", "added_tokens.json", "merges.txt")
TEMPLATE_FILES = ("chat_template.jinja", "additional_chat_templates/*.jinja")


def read_config(source: str) -> dict[str, Any]:
    path = Path(source)
    if not path.is_dir() and (path.exists() or path.is_absolute() or source.startswith(".")):
        raise InputError(f"{source} is not a folder")
    _check_files(path, "*config.json", "*.index.json")  # transformers would pass over a damaged generation config
    try:
        fields, _ = PreTrainedConfig.get_config_dict(source)
    except OSError as error:
        if path.is_dir():
            raise
        if isinstance(error.__cause__, GatedRepoError):
            raise InputError(f"{source} is gated: accept its terms on the Hub, and run `hf auth login`") from error
        raise InputError(f"{source} is neither a folder nor a model that could be fetched from the Hub") from error
    fields.pop("_name_or_path", None)  # a folder on the machine that saved it
    if has_file(source, "adapter_config.json"):
        raise InputError(f"{source} has an adapter (adapter_config.json) that would be dropped: merge it first")
    if not fields:
        raise InputError(f"{source} has no config.json")
    return fields


def _check_files(folder: Path, *patterns: str) -> None:
    for path in (path for pattern in patterns for path in folder.glob(pattern)):
        if not path.name.startswith("."):  # macOS leaves such files beside the real ones
            check_file(path)


def has_tokenizer(source: str) -> bool:
    return any(has_file(source, name) for name in TOKENIZER_MAIN_FILES)


def load_tokenizer(source: str) -> PreTrainedTokenizerBase:
    try:
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except Exception as error:  # the tokenizers library has no class of its own
        _check_files(Path(source), *TOKENIZER_FILES)
        cause = f"that loads: {error}" if has_tokenizer(source) else "files"
        raise InputError(f"{source} has no tokenizer {cause}") from error
    # Without its files, a tokenizer may load with an empty vocabulary.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise InputError(f"{source} has no tokenizer files")
    if tokenizer.chat_template is not None:
        try:
            tokenizer.apply_chat_template([{"role": "user", "content": "Hello"}], tokenize=False)
        except TemplateError as error:
            raise InputError(f"{source} has a chat template that is damaged or cut short: {error}") from error
    return tokenizer


def load_weights(
    model_class: type[PreTrainedModel],
    source: str,
    config: PreTrainedConfig,
    dtype: torch.dtype | str,
    new_prefix: tuple[str, ...] = (),
    is_a_part: bool = False,
) -> PreTrainedModel:
    """Only tensors whose names start with a `new_prefix` may be missing, and only a part of a model may leave any."""
    try:
        model, report = model_class.from_pretrained(
            source, config=config, dtype=dtype, output_loading_info=True, ignore_mismatched_sizes=True
        )
    except ImportError as error:
        if getattr(config, "quantization_config", None) is None:
            raise
        raise InputError(f"{source} is quantised, and its package is missing: {error}") from error
    except Exception:
        _check_files(Path(source), "*.safetensors", *TOKENIZER_FILES)
        raise
    check_tensors(
        source,
        unused=[] if is_a_part else report["unexpected_keys"],
        misshapen=[name for name, *_ in report["mismatched_keys"]],
        missing=[name for name in report["missing_keys"] if not name.startswith(new_prefix)],
    )
    return model


def check_tensors(source: str, unused: Iterable[str], misshapen: Iterable[str], missing: Iterable[str]) -> None:
    problems = []
    for problem, names in (
        ("has tensors that would be dropped", sorted(unused)),
        ("has tensors that do not fit its config", sorted(misshapen)),
        ("lacks tensors", sorted(missing)),
    ):
        if names:
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            problems.append(f"{problem}: {', '.join(names[:3])}{more}")
    if problems:
        raise InputError(f"{source} {'; and '.join(problems)}")
