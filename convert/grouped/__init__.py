"""Makes a grouped model of a stock one, and loads either kind. No code of the source is ever run."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from longreach.common.choices import NO_ENCODER
from longreach.common.configuration import FORMAT_VERSION
from longreach.common.errors import InputError
from longreach.convert.grouped import trained
from longreach.convert.grouped.encoder import set_encoder
from longreach.convert.grouped.tokenizer_facts import token_table, turn_markers
from longreach.convert.hub.provenance import record_provenance
from longreach.grouping.policies.words import FRONT_SOURCES
from longreach.store.checkpoints import model_folder
from longreach.store.families import BACKBONES, GROUPED, TRAINED_TYPE
from longreach.store.folders import new_folder, saving
from longreach.store.loading import load_tokenizer, load_weights, read_config

FRONT_PREFIX = "grouper.policies.words.front."
SPELLINGS = "grouper.table.spellings"  # format 1 has none


def convert_grouped(source: str, out: Path, dtype: torch.dtype | str = "auto", **settings: Any) -> None:
    """Writes a folder that loads as remote code. `settings` are grouping fields of the config."""
    with new_folder(out) as folder:
        model, tokenizer = load_grouped(source, dtype, **settings)
        record_provenance(model.config, source, folder)
        with saving(model, folder):
            tokenizer.save_pretrained(folder)


def load_grouped(
    source: str, dtype: torch.dtype | str = "auto", **settings: Any
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Loads a grouped model, a checkpoint of one, or a stock model as if converted, from a folder or a Hub name."""
    source = model_folder(source)
    model, tokenizer = load_grouped_model(source, dtype, **settings)
    return model, tokenizer or load_tokenizer(source)


def load_grouped_model(
    source: str,
    dtype: torch.dtype | str,
    weights_for: Iterable[str] = (),
    encoder: str | None = None,
    stock_encoder: str = NO_ENCODER,
    **settings: Any,
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase | None]:
    """The tokenizer comes too only if the model could not be built without it.

    The model gets the weights of the policy that it is set to, and of those in `weights_for`. `encoder` replaces its
    sentence encoder. Otherwise a stock model gets `stock_encoder`, and a grouped one keeps what it has.
    """
    saved = read_config(source)
    fields = saved | {name: value for name, value in settings.items() if value is not None}
    model_type = fields.pop("model_type", None)
    if model_type == TRAINED_TYPE:
        trained.check_base(source, fields)
        settings |= {"group_policy": fields["group_policy"], "group_base_model": fields["base_model"]}
        # Half precision would round away a part of what was learned, so it is used only on request.
        dtype, weights_for = torch.float32 if dtype == "auto" else dtype, [*weights_for, saved["group_policy"]]
        settings |= {"encoder": encoder, "stock_encoder": stock_encoder, "group_merging": fields.get("group_merging")}
        model, tokenizer = load_grouped(fields["base_model"], dtype, weights_for=weights_for, **settings)
        trained.merge_trained(model, source)
        return model, tokenizer
    if (model_class := (BACKBONES | GROUPED.classes).get(model_type)) is None:
        raise InputError(f"{source} has model_type {model_type!r}, which is not one of {', '.join(BACKBONES)}")

    config, is_stock = model_class.config_class(**fields), model_type in BACKBONES
    held = [] if is_stock else config.group_weights_for
    added = sorted({config.group_policy, *weights_for} - set(held))
    config.update({"group_weights_for": held + added, "format_version": FORMAT_VERSION})
    if "words" in added and "quantization_config" in fields:
        raise InputError(f"{source} is quantised, so the policy words cannot copy its first layer")
    tokenizer = load_tokenizer(source) if is_stock else None
    if tokenizer is not None:
        describe_tokenizer(config, tokenizer)
    new = ["model.grouper."] if is_stock else [f"model.grouper.policies.{policy}." for policy in added]
    if config.group_merging != saved.get("group_merging"):
        new += ["model.grouper.lora.", "model.grouper.policies.learned."]
    with torch.random.fork_rng(devices=[]):  # new weights start alike each time, so one source is always one model
        torch.default_generator.manual_seed(0)
        model = load_weights(model_class, source, config, dtype, new_prefix=(*new, f"model.{SPELLINGS}"))
    complete_token_table(model.model, lambda: tokenizer or load_tokenizer(source))
    if "words" in added:
        _copy_front(model.model)
    if encoder or is_stock:
        set_encoder(model, encoder or stock_encoder)
    return model, tokenizer


def describe_tokenizer(config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> None:
    config.turn_markers = turn_markers(tokenizer)
    config.group_anchor_ids = tokenizer.encode(" ...", add_special_tokens=False)


def complete_token_table(backbone: PreTrainedModel, tokenizer: Callable[[], PreTrainedTokenizerBase]) -> None:
    """Fills a table that is new, or from format 1. Only then is the tokenizer needed."""
    table = backbone.grouper.table
    if not table.spellings.any():
        table.load_state_dict(token_table(tokenizer(), backbone.config.token_table_size))


@torch.no_grad()
def _copy_front(backbone: PreTrainedModel) -> None:
    for name, parameter in backbone.named_parameters():
        if name.startswith(FRONT_PREFIX):
            module, kind = name.removeprefix(FRONT_PREFIX).split(".")
            parameter.copy_(backbone.layers[0].get_parameter(f"{FRONT_SOURCES[module]}.{kind}"))
