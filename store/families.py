"""The families of models, and how a saved one loads."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from transformers import BloomForCausalLM, MistralForCausalLM, PreTrainedModel

from longreach.common.errors import InputError
from longreach.modeling_grouped import BACKBONES
from longreach.modeling_lcm import LCMModel
from longreach.modeling_walsh import WalshForCausalLM
from longreach.store.checkpoints import model_folder
from longreach.store.loading import load_weights, read_config
from longreach.store.walsh_weights import migrate_guarded_model

TRAINED_TYPE = "grouped_checkpoint"  # holds only what was trained on top of a base model


@dataclass(frozen=True, eq=False)
class Family:
    name: str
    classes: dict[str, Any]  # by model type
    tag: str = ""  # for the Hub, which a family without one does not go to
    about: str = ""


def _by_type(*classes: Any) -> dict[str, Any]:
    return {model_class.config_class.model_type: model_class for model_class in classes}


GROUPED = Family(
    "a grouped model",
    _by_type(*BACKBONES.values()),
    "grouped-input",
    "This model reads a long prompt cheaply. At the ratio `auto` it skims the text and drops nothing. At a number, "
    "as in `generate(..., group_ratio=8)`, the sentences that bear on the request stay and the rest fold, so an "
    "answer can be missed. Ratio 1 is the stock model.",
)
WALSH = Family(
    "a Walsh model",
    _by_type(WalshForCausalLM),
    "walsh",
    "This model codes positions with Hadamard rows, to run past its training length.",
)
BASELINE = Family("a baseline for Walsh", _by_type(BloomForCausalLM, MistralForCausalLM))  # ALiBi and RoPE
CONCEPT = Family(
    "a concept model",
    _by_type(LCMModel),
    "large-concept-model",
    "A Large Concept Model: it deals in sentences' vectors, not in tokens.",
)


def family_of(model: PreTrainedModel | Mapping[str, Any]) -> Family | None:
    """Of a model, or of a config's fields. None for somebody else's model."""
    fields = model if isinstance(model, Mapping) else model.config.to_dict()
    model_type = fields.get("model_type")
    if model_type == TRAINED_TYPE:
        return GROUPED
    if model_type in BASELINE.classes:  # stock classes, so only this field tells that we trained it
        return BASELINE if fields.get("training_length") else None
    return next((family for family in (GROUPED, WALSH, CONCEPT) if model_type in family.classes), None)


def _load(source: str, dtype: torch.dtype | str, *families: Family, **overrides: Any) -> Any:
    source = model_folder(source)
    fields = read_config(source)
    model_type = fields.pop("model_type", None)
    for family in families:
        if model_class := family.classes.get(model_type):
            return load_weights(model_class, source, model_class.config_class(**fields | overrides), dtype)
    names = " or ".join(family.name for family in families)
    raise InputError(f"{source} has model_type {model_type!r}, not that of {names}")


def load_language_model(source: str, dtype: torch.dtype | str = "auto") -> PreTrainedModel:
    """What `longreach train walsh` writes."""
    # Trainer saves its checkpoints with the cache turned off.
    model = _load(source, dtype, WALSH, BASELINE, use_cache=True)
    model.generation_config.use_cache = True
    if isinstance(model, WalshForCausalLM) and model.config.guards_position_code:
        migrate_guarded_model(model)
    return model


def load_concept_model(source: str, dtype: torch.dtype | str = "auto") -> LCMModel:
    """What `longreach train codec` and `train lcm` write. By default in float32, whatever was saved."""
    return _load(source, torch.float32 if dtype == "auto" else dtype, CONCEPT)
