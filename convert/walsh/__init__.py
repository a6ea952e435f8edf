"""Converts a Walsh checkpoint from its author's layouts. No code of the source is ever run."""

from pathlib import Path
from typing import NamedTuple

from torch import Tensor
from tqdm import tqdm
from transformers import GenerationConfig
from transformers.utils import has_file

from longreach.convert.hub.provenance import record_provenance
from longreach.convert.walsh.conventions import Conventions, candidates, choose_conventions, make_config
from longreach.convert.walsh.layouts import WalshSource
from longreach.modeling_walsh import WalshForCausalLM
from longreach.store.folders import new_folder
from longreach.store.loading import has_tokenizer, load_tokenizer
from longreach.store.tensor_files import write_shards

MAX_SHARD_BYTES = 10**9


class Conversion(NamedTuple):
    conventions: Conventions
    bits_per_byte: float | None  # None if nothing was scored
    is_verified: bool


def convert_walsh(
    source: str, out: Path, fixed: Conventions, tokenizer_source: str | None = None, score: bool = True
) -> Conversion:
    """`fixed` holds the conventions that the caller knows."""
    with new_folder(out) as folder:
        checkpoint = WalshSource(source)
        if tokenizer_source is None and has_tokenizer(source):
            tokenizer_source = source
        options = candidates(checkpoint, fixed)
        conventions, bits_per_byte = options[0], None
        if tokenizer_source is not None:
            tokenizer = load_tokenizer(tokenizer_source)
            tokenizer.save_pretrained(folder)
            if score and not checkpoint.layout.is_verified:
                conventions, bits_per_byte = choose_conventions(checkpoint, tokenizer, options)

        def read(name: str) -> tuple[str, Tensor]:
            return name, checkpoint.read(name, conventions["qkv_layout"])

        tensors = map(read, tqdm(checkpoint.names, desc="writing", unit="tensor", disable=None))
        write_shards(tensors, folder, min(checkpoint.files.largest_file, MAX_SHARD_BYTES))
        dtype = read("lm_head.bias")[1].dtype
        config = make_config(checkpoint, conventions, architectures=[WalshForCausalLM.__name__], dtype=dtype)
        record_provenance(config, source, folder)
        config.save_pretrained(folder)
        if has_file(source, "generation_config.json"):
            GenerationConfig.from_pretrained(source).save_pretrained(folder)
        else:
            GenerationConfig.from_model_config(config).save_pretrained(folder)
    return Conversion(conventions, bits_per_byte, checkpoint.layout.is_verified or bits_per_byte is not None)
