"""Loads a model of any family or a checkpoint of one, and groups a stock model on the fly."""

from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from longreach.common.choices import NAMED_RATIOS
from longreach.common.errors import InputError
from longreach.convert.grouped import load_grouped_model
from longreach.store.checkpoints import model_folder
from longreach.store.families import CONCEPT, GROUPED, family_of, load_concept_model, load_language_model
from longreach.store.loading import load_tokenizer, read_config


def load_any(
    source: str, dtype: torch.dtype | str = "auto", **grouping: Any
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase | None]:
    """A concept model has no tokenizer beside it, since it holds its own."""
    source = model_folder(source)
    model, tokenizer = load_any_model(source, dtype, **grouping)
    return model, None if family_of(model) is CONCEPT else tokenizer or load_tokenizer(source)


def load_any_model(
    source: str, dtype: torch.dtype | str, **grouping: Any
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase | None]:
    """The tokenizer comes too only if the model could not be built without it."""
    family = family_of(read_config(source)) or GROUPED
    if family is GROUPED:
        return load_grouped_model(source, dtype, **grouping)
    if any(value not in (None, 1, *NAMED_RATIOS) for name, value in grouping.items() if name.startswith("group_")):
        raise InputError(f"{source} is {family.name}, which does not group its input")
    load = load_concept_model if family is CONCEPT else load_language_model
    return load(source, dtype), None
