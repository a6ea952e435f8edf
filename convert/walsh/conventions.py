"""Finds the conventions that a Walsh checkpoint was trained with, by how well it reads English under each."""

import math
from itertools import product
from typing import Any

import torch
from torch import nn
from tqdm import trange
from transformers import PreTrainedTokenizerBase

from longreach.common.errors import InputError
from longreach.configuration_walsh import BIT_OFFSETS, WalshConfig
from longreach.convert.walsh.layouts import WalshSource
from longreach.modeling_walsh import WalshLayer, add_positions

PARAGRAPH = (
    "It was late in the afternoon when the old man came to the door of the house. He had been walking all day, and he "
    "was very tired. The woman who lived there asked him to come in and sit down by the fire, and she gave him some "
    "bread and a cup of tea. When he had eaten, he told her that he was looking for his son, who had gone away to the "
    "city many years before and had never written to say where he was. The woman listened to all that he had to say, "
    "and then she went to the window and looked out for a long time. At last she turned round and said that she "
    "thought she had seen the young man, for he had stopped at the same house in the spring, and had sat in the same "
    "chair."
)

# Bits per byte that a trained model stays under. A small one need do little more than beat chance clearly.
LARGE_MODEL_PARAMETERS, LARGE_MODEL_LIMIT = 500_000_000, 1.5
SMALL_MODEL_LIMIT, SHARE_OF_CHANCE = 3.5, 0.65

Conventions = dict[str, Any]


def candidates(source: WalshSource, fixed: Conventions) -> list[Conventions]:
    """Every combination that agrees with `fixed`. The first is what the config and the model card suggest."""
    stated = WalshConfig(**source.fields)
    choices: dict[str, list[Any]] = {
        "position_bits": [stated.position_bits, *BIT_OFFSETS],
        "position_gain": [stated.position_gain, 1.0],
        "embedding_scale": [stated.embedding_multiplier, 1.0],
        "residual_scale": [stated.residual_multiplier, 1.0],
        "qkv_layout": ["blocks", "heads"],
    }
    choices |= {name: [value] for name, value in fixed.items()}
    return [dict(zip(choices, values, strict=True)) for values in product(*map(dict.fromkeys, choices.values()))]


def make_config(source: WalshSource, conventions: Conventions, **fields: Any) -> WalshConfig:
    chosen = {name: value for name, value in conventions.items() if name != "qkv_layout"}
    return WalshConfig(**source.fields | chosen | fields)


@torch.no_grad()
def choose_conventions(
    source: WalshSource, tokenizer: PreTrainedTokenizerBase, options: list[Conventions]
) -> tuple[Conventions, float]:
    """The best option and its bits per byte. All options pass through a layer before the next one is read."""
    configs = [make_config(source, option, attn_implementation="sdpa") for option in options]
    ids = torch.tensor(tokenizer.encode(PARAGRAPH))[: configs[0].max_position_embeddings]
    if ids.max() >= configs[0].vocab_size:
        raise InputError(f"the tokenizer has ids past the model's vocabulary of {configs[0].vocab_size}")
    embeds = source.read("model.embed_tokens.weight", "blocks")[ids[None, :-1]].float()
    hidden = [add_positions(embeds, torch.arange(len(ids) - 1)[None], config) for config in configs]

    with torch.device("meta"):
        layers = [WalshLayer(config, 0).eval() for config in configs]
    for number in trange(configs[0].num_hidden_layers, desc="scoring", unit="layer", disable=None):
        for qkv_layout in {option["qkv_layout"] for option in options}:
            names = layers[0].state_dict()
            weights = {name: source.read(f"model.layers.{number}.{name}", qkv_layout).float() for name in names}
            for index, (layer, option) in enumerate(zip(layers, options, strict=True)):
                if option["qkv_layout"] == qkv_layout:
                    hidden[index] = torch.func.functional_call(layer, weights, hidden[index])

    head = [source.read(f"lm_head.{kind}", "blocks").float() for kind in ("weight", "bias")]
    logits = (nn.functional.linear(states[0], *head) for states in hidden)
    losses = torch.stack([nn.functional.cross_entropy(scores, ids[1:], reduction="none") for scores in logits])
    best, *rivals = losses.mean(1).nan_to_num(math.inf).argsort(stable=True).tolist()
    tokens_per_byte = (len(ids) - 1) / len(tokenizer.decode(ids[1:], skip_special_tokens=True).encode())
    bits_per_byte = losses[best].mean().item() / math.log(2) * tokens_per_byte

    limit = min(SMALL_MODEL_LIMIT, SHARE_OF_CHANCE * math.log2(configs[0].vocab_size) * tokens_per_byte)
    if source.parameters >= LARGE_MODEL_PARAMETERS:
        limit = LARGE_MODEL_LIMIT
    if not bits_per_byte <= limit:
        raise InputError(
            f"under no convention does this checkpoint read English as a trained model would: at best "
            f"{bits_per_byte:.2f} bits per byte, over the limit of {limit:.2f}. Check the tokenizer, or give the "
            f"conventions with --no-score"
        )
    for rival in rivals:
        lead = losses[rival] - losses[best]
        if lead.mean() <= lead.std() / math.sqrt(len(lead)):  # within one standard error
            doubts = (f"{name} {a} or {b}" for name, a in options[best].items() if a != (b := options[rival][name]))
            raise InputError(f"scoring cannot tell conventions apart: {', '.join(doubts)}. Give them as options")
    return options[best], bits_per_byte
