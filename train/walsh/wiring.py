"""Starts a new model with induction heads (Olsson et al., 2022), or recall would take thousands of steps to appear.

A layer's first head looks back one token, and so marks each token with those before it. A later layer's last head
seeks the query's latest tokens among those marks, and copies what it finds. Each position code looks back in its own
way. All of these weights are trainable.

D width, H heads, E head width.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad
from transformers import BloomForCausalLM, MistralForCausalLM, PreTrainedConfig

from longreach.modeling_walsh import WalshForCausalLM, position_code
from longreach.store.walsh_weights import zero_overwritten_rows

MARK_GAIN, COPY_GAIN = 1.5, 0.7  # beside the token's own embedding
OLDER_GAIN, MARKED_TOKENS = 0.6, 4
# In nats.
MATCH_SCORE, ALIBI_MATCH_SCORE = 10.0, 24.0
ROPE_PAIR_SCORE = 16.0

WALSH_EMBEDDING_STD = 0.025  # small weights learn sooner, since Adam's steps have one size
ROPE_EMBEDDING_STD, ROPE_CONSTANT_SHARE, ROPE_NORM_GAIN = 0.3, 0.2, 0.2
EVERY_CHANNEL = slice(None)


class Heads(NamedTuple):
    """Views [H, E, D] of a layer's weights."""

    query: Tensor
    key: Tensor
    value: Tensor
    output: Tensor


class Directions(NamedTuple):
    """Parts [E, D] of the hidden state."""

    token: Tensor
    mark: Tensor
    other: Tensor


def can_wire(config: PreTrainedConfig, positions: int) -> bool:
    """By Walsh's needs whatever the code, so that all start alike."""
    head_width, digits = config.hidden_size // config.num_attention_heads, (positions - 1).bit_length()
    has_room = digits + 1 < head_width and digits + 2 + 2 * head_width <= config.hidden_size
    return has_room and config.num_hidden_layers > 1


@torch.no_grad()
def wire_walsh(model: WalshForCausalLM) -> None:
    """Enable the distance channels, through which each layer's first head attends to the previous token."""
    config = model.config
    config.enable_distance_channels()
    config.embedding_scale = 1 / WALSH_EMBEDDING_STD
    model.model.embed_tokens.weight.normal_(std=WALSH_EMBEDDING_STD)
    layers = [_heads(layer.self_attn, config.num_attention_heads) for layer in model.model.layers]
    for heads in layers:
        heads.query[0], heads.key[0] = 0, 0
    zero_overwritten_rows(model)
    encodings = position_code(torch.tensor([0, *(2**bit for bit in range(config.num_position_bits))]), config)
    # LayerNorm subtracts the mean, so the all-ones direction is unusable too.
    reserved = torch.cat([encodings[1:] - encodings[0], torch.ones(1, config.hidden_size)])
    _add_induction(layers, reserved, 1 + encodings[0].square().mean().item(), config.residual_multiplier)


@torch.no_grad()
def wire_rope(model: MistralForCausalLM) -> None:
    """The faster half of the channels looks back, and the slower half matches tokens."""
    config, embeddings = model.config, model.model.embed_tokens.weight
    # Mistral has no biases, so a direction that all embeddings share stands in for them.
    constant = normalize(torch.randn(1, config.hidden_size))
    length, variance = (ROPE_CONSTANT_SHARE * config.hidden_size) ** 0.5, 1 + ROPE_CONSTANT_SHARE
    tokens = normalize(embeddings - embeddings @ constant.T @ constant) * config.hidden_size**0.5
    embeddings.copy_(ROPE_EMBEDDING_STD * (tokens + length * constant))
    for name, weights in model.named_parameters():
        if name.endswith(("post_attention_layernorm.weight", "model.norm.weight")):
            weights.fill_(ROPE_NORM_GAIN)  # or the MLPs would drown the marks at once

    layers = [_heads(layer.self_attn, config.num_attention_heads) for layer in model.model.layers]
    turns = model.model.rotary_emb.inv_freq
    is_fast = (torch.arange(len(turns)) < len(turns) // 2).repeat(2)
    read = is_fast[:, None] * constant / length * (ROPE_PAIR_SCORE * config.head_dim**0.5 * variance) ** 0.5
    for heads in layers:
        heads.query[0] = pad(turns.sqrt(), (0, len(turns)))[:, None] * read
        heads.key[0] = torch.cat([turns.cos(), turns.sin()])[:, None] * read
    _add_induction(layers, constant, variance, ROPE_EMBEDDING_STD, matching=~is_fast)


@torch.no_grad()
def wire_alibi(model: BloomForCausalLM) -> None:
    """No slope is steep enough to single out the previous token, so a mark is a fading sum of the latest ones."""
    count, width, layers = model.config.n_head, model.config.hidden_size, []
    for layer in model.transformer.h:
        query, key, value = layer.self_attention.query_key_value.weight.view(count, 3, -1, width).unbind(1)
        layers.append(Heads(query, key, value, layer.self_attention.dense.weight.T.view(count, -1, width)))
    head_width = width // count
    parts = _directions(torch.ones(1, width), head_width)
    steepest = model.transformer.build_alibi_tensor(torch.ones(1, 2), count, torch.float32)[0, 0, 1]
    fade, first = (-steepest).exp(), layers[0]
    first.query[0], first.key[0] = 0, 0
    first.value[0], first.output[0] = parts.token, parts.mark / (1 - fade)

    earlier_mark, mark_variance = (parts.mark - parts.token) / fade, 1 / (1 - fade**2)
    state_variance = 1 + mark_variance * head_width / width
    gain = (ALIBI_MATCH_SCORE * state_variance / mark_variance / head_width**0.5) ** 0.5
    for number, heads in enumerate(layers[1:]):
        heads.query[-1], heads.key[-1] = gain * parts.mark, gain * earlier_mark
        _copy(heads, parts, number, residual=1)


def _heads(attention: Any, count: int) -> Heads:
    matrices = attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight, attention.o_proj.weight.T
    return Heads(*(matrix.unflatten(0, (count, -1)) for matrix in matrices))


def _directions(taken: Tensor, head_width: int) -> Directions:
    """At right angles to those that are taken."""
    count, width = taken.shape
    free = torch.linalg.qr(torch.cat([taken.T, torch.randn(width, width - count)], 1)).Q.T[count:]
    return Directions(free[-head_width:], free[-2 * head_width : -head_width], free[:head_width])


def _add_induction(
    layers: list[Heads], taken: Tensor, variance: float, residual: float, matching: Tensor | slice = EVERY_CHANNEL
) -> None:
    """For first heads that look back. An embedding has this `variance`, of which its token has 1."""
    _, head_width, width = layers[0].value.shape
    parts = _directions(taken, head_width)
    layers[0].value[0], layers[0].output[0] = parts.token, MARK_GAIN * residual * parts.mark

    older_mark = parts.mark.roll(1, 0)  # so that a mark keeps its tokens in order
    marked = torch.tensor([MARK_GAIN])  # the weight of each, from the nearest back
    for number, heads in enumerate(layers[1:]):
        query, key = (parts.token + older_mark / marked.norm())[matching], parts.mark[matching]
        sought = pad(marked / marked.norm(), (1, 0), value=1)[:-1]
        state_variance = variance + marked.square().sum() * head_width / width
        gain = (MATCH_SCORE * state_variance * head_width**0.5 / (sought @ marked) / len(key)) ** 0.5
        heads.query[-1, matching], heads.key[-1, matching] = gain * query, gain * key
        _copy(heads, parts, number, residual)
        if len(marked) < MARKED_TOKENS:
            heads.value[0], heads.output[0] = older_mark, OLDER_GAIN * residual * parts.mark
            marked = pad(marked, (0, 1)) + OLDER_GAIN * pad(marked, (1, 0))


def _copy(heads: Heads, parts: Directions, number: int, residual: float) -> None:
    """A head is narrower than an embedding, so layers take turns with its parts."""
    copied = parts.token if number % 2 else parts.other
    heads.value[-1], heads.output[-1] = copied, COPY_GAIN * residual * copied
