"""The two layouts in which the Walsh model's author saves it, mapped to our config and tensor names."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from longreach.common.errors import InputError
from longreach.configuration_walsh import WalshConfig
from longreach.modeling_walsh import WalshForCausalLM
from longreach.store.loading import check_tensors, read_config
from longreach.store.tensor_files import TensorFiles

FUSED = "attention.in_proj"
FUSED_PARTS = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
SHARED_LAYER_NAMES = {
    "self_attn.o_proj": "attention.output_linear",
    "up_proj": "feedforward.linear1",
    "down_proj": "feedforward.linear2",
    "attention_norm": "norm1",
    "mlp_norm": "norm2",
}


@dataclass(frozen=True)
class AuthorLayout:
    prefix: str
    names: dict[str, str]  # our modules, and theirs
    own_fields: Callable[[dict[str, Any]], dict[str, Any]]
    is_verified: bool  # against logits from the author's code


LAYOUTS = {
    # dinalt/walsh-1-7b
    "walsh-causal-v1": AuthorLayout(
        "transformer_head.",
        {"model.embed_tokens": "embedding", "lm_head": "output_projection"} | dict.fromkeys(FUSED_PARTS, FUSED),
        lambda fields: {
            "hidden_size": fields["d_embed"],
            "pad_token_id": fields.get("pad_index", fields.get("pad_token_id")),
            "residual_scale": (fields.get("layer_args") or {}).get("alpha"),
            "position_gain": (fields.get("positional_encoder_args") or {}).get("gain", WalshConfig.position_gain),
        },
        is_verified=False,
    ),
    # Later exports from jdinalt/forgather
    "forgather-dynamic-causal-walsh_pe": AuthorLayout(
        "causal_lm.",
        {"model.embed_tokens": "input_encoder.embedding", "lm_head": "output_decoder"}
        | dict(zip(FUSED_PARTS, (f"attention.{part}_linear" for part in ("query", "key", "value")), strict=True)),
        lambda fields: {
            "hidden_size": fields["hidden_size"],
            "hidden_act": "relu",
            "residual_scale": 1.0,
            "position_bits": "centered",
            "position_gain": 0.333,
        },
        is_verified=True,
    ),
}


class WalshSource:
    """An author's checkpoint, checked to fill our model exactly, and read under our names."""

    def __init__(self, source: str) -> None:
        theirs = read_config(source)
        if (model_type := theirs.get("model_type")) not in LAYOUTS:
            raise InputError(f"{source} has model_type {model_type!r}, not {' or '.join(LAYOUTS)}")
        self.layout = LAYOUTS[model_type]
        try:
            self.fields = self._our_fields(theirs)
        except KeyError as error:
            raise InputError(f"the config of {source} lacks {error}") from error
        with torch.device("meta"):
            targets = WalshForCausalLM(WalshConfig(**self.fields)).state_dict()
        self.names = list(targets)
        self.parameters = sum(tensor.numel() for tensor in targets.values())

        self.files = TensorFiles(source)
        wanted = {}
        for name, tensor in targets.items():
            rows = len(tensor) * (len(FUSED_PARTS) if FUSED in self._their_name(name) else 1)
            wanted[self._their_name(name)] = (rows, *tensor.shape[1:])
        found = self.files.shapes
        check_tensors(
            source,
            unused=found.keys() - wanted.keys(),
            misshapen=[name for name in found.keys() & wanted.keys() if found[name] != wanted[name]],
            missing=wanted.keys() - found.keys(),
        )

    def read(self, name: str, qkv_layout: str) -> Tensor:
        """`qkv_layout` says if a fused projection is three "blocks", or has q, k and v within each of its "heads"."""
        if FUSED not in (theirs := self._their_name(name)):
            return self.files.read(theirs)
        part = next(index for index, module in enumerate(FUSED_PARTS) if module in name)
        outer = self.fields["num_attention_heads"] if qkv_layout == "heads" else 1
        return self.files.read(theirs).unflatten(0, (outer, len(FUSED_PARTS), -1))[:, part].flatten(0, 1)

    def _our_fields(self, theirs: dict[str, Any]) -> dict[str, Any]:
        fields = {name: theirs[name] for name in ("vocab_size", "num_hidden_layers", "num_attention_heads")}
        fields |= {name: theirs.get(name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
        # The position encoder's own limit sets the number of binary digits.
        positions = (theirs.get("positional_encoder_args") or {}).get("max_seq") or theirs["max_sequence_length"]
        fields |= {"intermediate_size": theirs["dim_feedforward"], "max_position_embeddings": positions}
        return fields | self.layout.own_fields(theirs)

    def _their_name(self, name: str) -> str:
        module, _, kind = name.rpartition(".")
        names, layer = SHARED_LAYER_NAMES | self.layout.names, ""
        if module.startswith("model.layers."):
            _, _, number, module = module.split(".", 3)
            layer = f"layer_stack.layers.{number}."
        return f"{self.layout.prefix}{layer}{names[module]}.{kind}"
