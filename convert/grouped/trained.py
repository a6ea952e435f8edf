"""A checkpoint that holds only what was trained on top of a base model, and how it merges into that model."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import PreTrainedModel

from longreach.common.configuration import FORMAT_VERSION, check_format_version
from longreach.common.errors import InputError
from longreach.grouping.model import FORMAT_1_TRACE
from longreach.store.checkpoints import model_folder
from longreach.store.families import TRAINED_TYPE
from longreach.store.files import write_json
from longreach.store.loading import check_tensors, read_config
from longreach.store.tensor_files import TensorFiles, check_finite, weights_digest

# In format 1 a LoRA is part of the backbone's weights, and its two factors are named as peft names them.
LORA_IN, LORA_OUT = ".lora_A.default.weight", ".lora_B.default.weight"


def base_fields(base: str) -> dict[str, str]:
    """How a checkpoint names its base model, and knows it again."""
    fields = read_config(model_folder(base))
    # Training that goes on from such a checkpoint saves all of its tensors anew.
    if fields.get("model_type") == TRAINED_TYPE and fields.get("group_merging"):
        base = fields["base_model"]
    name = str(Path(base).resolve()) if Path(base).exists() else base
    return {"base_model": name, "base_digest": weights_digest(model_folder(base))}


def write_trained_config(
    folder: Path, base: dict[str, str], policy: str, merging: dict[str, Any] | None, training: dict[str, Any]
) -> None:
    fields = {"model_type": TRAINED_TYPE, "format_version": FORMAT_VERSION, "group_policy": policy}
    training = {name: value for name, value in training.items() if name not in ("model", "prepared")}
    write_json(folder / "config.json", fields | base | {"group_merging": merging, "training": training})


def trained_prefixes(merging: dict[str, Any] | None) -> tuple[str, ...]:
    """The modules that a checkpoint must hold whole."""
    if merging is None:
        return ("model.grouper.adapter.",)
    adapter = "model.grouper.policies.learned." if merging["policy"] == "learned" else "model.grouper.adapter."
    return adapter, "model.grouper.lora."


def check_base(source: str, fields: dict[str, Any]) -> None:
    check_format_version(fields["format_version"], source)
    read_config(base := model_folder(fields["base_model"]))
    if "base_digest" in fields and fields["base_digest"] != weights_digest(base):
        raise InputError(f"{source} was trained on other weights than {base} has now: put that model back")


@torch.no_grad()
def merge_trained(model: PreTrainedModel, source: str) -> None:
    trained = {name: tensor.float() for name, tensor in TensorFiles(source)}
    check_finite(source, trained.items())
    trained.pop(f"model.{FORMAT_1_TRACE}", None)
    fields, updates = read_config(source), {}
    for stem in [name.removesuffix(LORA_IN) for name in trained if name.endswith(LORA_IN)]:
        if stem + LORA_OUT in trained:
            product = trained.pop(stem + LORA_OUT) @ trained.pop(stem + LORA_IN)
            updates[f"{stem}.weight"] = fields["lora_scale"] * product

    weights, given = dict(model.named_parameters()), trained | updates
    required = trained_prefixes(fields.get("group_merging"))
    check_tensors(
        source,
        unused=[name for name in given if name not in weights],
        misshapen=[name for name in given if name in weights and weights[name].shape != given[name].shape],
        missing=[name for name in weights if name.startswith(required) and name not in trained],
    )
    for name, tensor in trained.items():
        weights[name].copy_(tensor)
    for name, update in updates.items():
        weights[name].copy_(weights[name] + update)


def copy_trained(source: str, fields: dict[str, Any], folder: Path, dtype: torch.dtype) -> None:
    """Without the optimiser's state."""
    # A norm's weights differ from 1 by less than a byte can tell.
    for_vectors = dtype if dtype.itemsize > 1 else torch.float16
    tensors = {name: tensor.to(dtype if tensor.dim() > 1 else for_vectors) for name, tensor in TensorFiles(source)}
    check_finite(source, ((name, tensor.float()) for name, tensor in tensors.items()))
    save_file(tensors, folder / "model.safetensors")
    write_json(folder / "config.json", fields)
