"""Reads a sentence-transformers model into a grouped model's `SentenceEncoder`."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import cached_file

from longreach.common.choices import NO_ENCODER
from longreach.common.errors import InputError
from longreach.grouping.retrieval.sentence_encoder import MAX_TOKENS, SentenceEncoder
from longreach.store.files import read_json
from longreach.store.loading import check_tensors, read_config
from longreach.store.names import is_hub_name
from longreach.store.tensor_files import TensorFiles

# Our parts of a layer, and BERT's.
PARTS = {
    "attend": ("attention.self.query", "attention.self.key", "attention.self.value"),
    "mix": ("attention.output.dense",),
    "mix_norm": ("attention.output.LayerNorm",),
    "expand": ("intermediate.dense",),
    "contract": ("output.dense",),
    "contract_norm": ("output.LayerNorm",),
}
MODEL_TYPES = ("bert", "roberta", "xlm-roberta")


def set_encoder(model: PreTrainedModel, source: str) -> None:
    encoder, fields = load_encoder(source)
    model.model.grouper.encoder, model.config.group_encoder = encoder, fields


def load_encoder(source: str) -> tuple[SentenceEncoder | None, dict[str, Any] | None]:
    """Return the encoder and the value of the config's `group_encoder`. Both are None if `source` is "none"."""
    if source == NO_ENCODER:
        return None, None
    try:
        fields, tensors = _read(source)
    except (InputError, OSError) as error:
        raise InputError(
            f"the sentence encoder {source} could not be loaded. To match passages without one, pass "
            f'--encoder {NO_ENCODER} (in Python, encoder="{NO_ENCODER}"). Cause: {error}'
        ) from error
    with torch.device("meta"):
        encoder = SentenceEncoder(fields)
    encoder.load_state_dict(tensors, assign=True)
    return encoder, fields


def _read(source: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    config = read_config(source)
    if config.get("model_type") not in MODEL_TYPES or config.get("hidden_act") != "gelu":
        raise InputError(f"{source} is not a sentence encoder of the type {' or '.join(MODEL_TYPES)}")
    files, pooling = TensorFiles(source), read_json(Path(cached_file(source, "1_Pooling/config.json")))

    def read(name: str) -> Tensor:
        check_tensors(source, [], [], missing={name} - set(files.shapes))
        return files.read(name)

    first_position = 0 if config["model_type"] == "bert" else config["pad_token_id"] + 1
    positions = read("embeddings.position_embeddings.weight")[first_position : first_position + MAX_TOKENS]
    tokenizer = bytearray(Path(cached_file(source, "tokenizer.json")).read_bytes())
    tensors = {
        "tokenizer_json": torch.frombuffer(tokenizer, dtype=torch.uint8),
        "words": read("embeddings.word_embeddings.weight").bfloat16().view(torch.int16),
        "positions": positions.float() + read("embeddings.token_type_embeddings.weight")[0].float(),
    }
    for kind in ("weight", "bias"):
        tensors[f"first_norm.{kind}"] = read(f"embeddings.LayerNorm.{kind}")
        for layer in range(config["num_hidden_layers"]):
            for ours, theirs in PARTS.items():
                parts = [read(f"encoder.layer.{layer}.{name}.{kind}") for name in theirs]
                tensors[f"blocks.{layer}.{ours}.{kind}"] = torch.cat(parts)
    fields = {
        "source": source if is_hub_name(source) else None,
        "vocabulary": len(tensors["words"]),
        "tokenizer_bytes": len(tokenizer),
        "width": config["hidden_size"],
        "inner_width": config["intermediate_size"],
        "layers": config["num_hidden_layers"],
        "heads": config["num_attention_heads"],
        "epsilon": config["layer_norm_eps"],
        "pools_by_mean": not (pooling.get("pooling_mode_cls_token") or pooling.get("pooling_mode") == "cls"),
    }
    return fields, tensors
