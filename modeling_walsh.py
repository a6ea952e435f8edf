"""The Hadamard-Walsh model (dinalt/walsh-1-7b): a post-norm transformer with an absolute position code.

A position is a sum of rows of a Hadamard matrix, one row for each of its binary digits. Residuals and initialisation
follow DeepNet (arXiv 2203.00555).

`config.distance_channels` is our addition. A distance is linear in the bits of two positions, so R + 1 channels of a
head's query and key can score it as ALiBi does (arXiv 2108.12409). They are computed from `position_ids` and have no
weights, so fine-tuning and quantization cannot change them, and they need no support from the attention kernel.

A jump forward in `position_ids` is a skip within one sequence. Only a position that fails to increase, or explicit
sequence lengths, starts a packed sequence. transformers takes any jump for a start, so it never sees our positions.

B batch size, T new tokens, D hidden size, H heads, E head dimension, R position bits.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache, GenerationMixin, PreTrainedConfig, PreTrainedModel, initialization
from transformers.activations import ACT2FN
from transformers.masking_utils import create_causal_mask
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama.modeling_llama import eager_attention_forward
from transformers.utils.generic import can_return_tuple, merge_with_config_defaults
from transformers.utils.output_capturing import capture_outputs

from .common.attention import AttentionPlan, build_key_bias
from .common.compat import CACHE_ARGUMENT, assert_without_sync, get_attention_implementation
from .common.cpu_kernels import with_cpu_kernels
from .common.decoding import Decoder
from .common.errors import InputError
from .common.fused_ops import ACTIVATIONS, FusedLinear, FusedOps
from .common.generation import FusedDecodingMixin, with_decoder
from .common.op_selection import can_bypass_modules, mark_original_modules
from .common.tensor_ops import compute_position_ids
from .configuration_walsh import BIT_OFFSETS, WalshConfig

# Saved models with distance channels depend on these values. Slopes are in nats per token, and repeat over the heads.
FIRST_LAYER_SLOPES, LATER_LAYER_SLOPES = (2, 1 / 2, 1 / 4, 1 / 16), (2, 1 / 4, 1 / 32)
MAX_EXACT_PENALTY = 6.0  # in nats. A larger distance penalty is only guaranteed to be at least this.
ODD_DISTANCE_BONUS = 6.0  # in nats, so that head 0 attends to the previous token rather than the current one


def _digits(numbers: Tensor, shifts: Tensor) -> Tensor:
    return ((numbers[..., None] >> shifts) & 1).float()


def _hadamard_rows(rows: tuple[int, ...], width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The shift [R] of each binary digit, and its row [R, D]."""
    columns, shifts = torch.arange(width, device=device), torch.arange(width.bit_length(), device=device)
    # Row by row, since a tensor made from a list starts on the host, which a CUDA graph cannot hold.
    shared_ones = _digits(torch.stack([columns & row for row in rows]), shifts).sum(-1)
    return torch.arange(len(rows), device=device), 1 - 2 * (shared_ones % 2)


_kept_hadamard_rows = lru_cache(maxsize=None)(_hadamard_rows)


def _validate_positions(position_ids: Tensor, config: WalshConfig) -> None:
    in_range = ((position_ids >= 0) & (position_ids < config.max_position_embeddings)).all()
    message = f"positions must be from 0 to {config.max_position_embeddings - 1}: see max_position_embeddings"
    if torch.compiler.is_compiling():
        assert_without_sync(in_range, message)
    elif not in_range:
        raise InputError(f"{message}. Got {int(position_ids.min())} to {int(position_ids.max())}")


def position_code(position_ids: Tensor, config: WalshConfig) -> Tensor:
    """[B, T] -> [B, T, D] in float32. Before the gain it is a sum of a few halves, which every dtype holds exactly."""
    # The compiler's stand-in tensors must not be kept.
    tables = _hadamard_rows if torch.compiler.is_compiling() else _kept_hadamard_rows
    shifts, hadamard = tables(tuple(config.checked_position_rows()), config.hidden_size, position_ids.device)
    weights = _digits(position_ids, shifts) - BIT_OFFSETS[config.position_bits]
    return config.position_gain * (weights @ hadamard).float()


def add_positions(embeds: Tensor, position_ids: Tensor, config: WalshConfig) -> Tensor:
    scaled = config.embedding_multiplier * embeds.float()
    return (scaled + position_code(position_ids, config).to(embeds.device)).to(embeds.dtype)


class DistanceChannels(NamedTuple):
    """The distance channels of one layer, for the positions of one forward pass."""

    mask: Tensor  # [H, 1, E], true at each distance channel
    query: Tensor  # [B, H, T, E]
    key: Tensor  # [B, 1, T, E]

    def write_channels(self, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        """Return copies of `query` and `key` [B, H, T, E] with their distance channels overwritten."""
        # `to` is a no-op except under autocast, or with layers on several devices.
        mask = self.mask.to(query.device)
        return torch.where(mask, self.query.to(query), query), torch.where(mask, self.key.to(key), key)


class _DistanceTables(NamedTuple):
    """The parts that do not depend on positions. Along a dimension of size 2 are the first layer and the later ones."""

    mask: Tensor  # [2, H, 1, E]
    bit_values: Tensor  # [E]: 2 ** channel for the first R channels, then 0
    is_constant: Tensor  # [E], true at channel R
    half_rewards: Tensor  # [2, 1, H, 1, E]
    half_costs: Tensor  # [2, 1, H, 1, E]


def _build_distance_tables(num_heads: int, head_dim: int, num_bits: int, device: torch.device) -> _DistanceTables:
    """A bit adds a reward to the score if only the key has it, and subtracts a cost if only the query has it.

    A cost exceeds the sum of all lower rewards by one slope, so a carry costs one slope, like any other increment.
    """
    channels, heads = torch.arange(head_dim, device=device), torch.arange(num_heads, device=device)[:, None, None]
    is_bit = channels < num_bits
    bit_values = is_bit * 2 ** channels.clamp(max=num_bits)
    slopes = torch.stack(  # filled on the device, because a CUDA graph cannot capture a copy from the host
        [
            torch.full((), float(cycle[head % len(cycle)]), dtype=torch.float32, device=device)
            for cycle in (FIRST_LAYER_SLOPES, LATER_LAYER_SLOPES)
            for head in range(num_heads)
        ]
    ).view(2, 1, num_heads, 1, 1)
    rewards = (slopes * bit_values).clamp(max=MAX_EXACT_PENALTY)
    costs = is_bit * (slopes + rewards.cumsum(-1) - rewards)
    bonus = ODD_DISTANCE_BONUS * ((heads == 0) & (bit_values == 1))
    # After the first layer, the last head has no distance channels, so that it can retrieve from any distance.
    mask = torch.stack([heads < num_heads, heads < num_heads - 1]) & (channels <= num_bits)
    return _DistanceTables(mask, bit_values, channels == num_bits, (rewards + bonus) / 2, (costs - bonus) / 2)


# Never evicted, because a CUDA graph may refer to them. Never inference tensors, which autograd cannot save.
_get_cached_distance_tables = lru_cache(maxsize=None)(torch.inference_mode(False)(_build_distance_tables))


def compute_distance_channels(
    position_ids: Tensor, config: WalshConfig, dtype: torch.dtype
) -> list[DistanceChannels | None]:
    """Return each layer's channels for `position_ids` [B, T], or None for each without `config.distance_channels`."""
    if not config.distance_channels:
        return [None] * config.num_hidden_layers
    head_dim = config.hidden_size // config.num_attention_heads
    get_tables = _build_distance_tables if torch.compiler.is_compiling() else _get_cached_distance_tables
    tables = get_tables(config.num_attention_heads, head_dim, config.num_position_bits, position_ids.device)

    is_set = position_ids[:, None, :, None] & tables.bit_values == tables.bit_values  # true at the constant channel
    signs = torch.where(is_set, 1.0, -1.0).float()
    query = torch.where(is_set, tables.half_costs, tables.half_rewards)
    # The constant channel makes the score 0 at distance 0, so that half precision rounds nearby scores least.
    query = (query - tables.is_constant * (query * signs).sum(-1, keepdim=True)).to(dtype)
    # The key cancels the attention scale. Rewards and costs then stay exact in bfloat16, as a carry requires.
    key = (signs * head_dim**0.5).to(dtype)
    first_layer, later_layers = (DistanceChannels(tables.mask[index], query[index], key) for index in range(2))
    return [first_layer, *[later_layers] * (config.num_hidden_layers - 1)]


def packed_starts(
    embeds: Tensor, position_ids: Tensor | None, attention_mask: Tensor | None, boundaries: Tensor | None
) -> Tensor | None:
    """[B, T]: where a further sequence starts within a row, or None if none does."""
    rows, length = embeds.shape[:2]
    if length == 1 or (boundaries is None and position_ids is None):
        return None
    if boundaries is not None:
        starts = torch.isin(torch.arange(rows * length, device=embeds.device), boundaries).view(rows, length)[:, 1:]
    elif position_ids is not None:
        starts = (position_ids.diff() <= 0).expand(rows, -1)
    if attention_mask is not None:
        if attention_mask.ndim != 2:
            return None
        starts = starts & attention_mask[:, -length:][:, 1:].bool()  # padding has arbitrary positions
        starts = starts & (attention_mask.cumsum(1)[:, -length:-1] > 0)
    return nn.functional.pad(starts, (1, 0)) if torch.compiler.is_compiling() or starts.any() else None


def count_positions(
    embeds: Tensor, attention_mask: Tensor | None, cache: Cache | None, starts: Tensor | None
) -> Tensor:
    """Each token's place in its own sequence. The code is absolute, so padding must not count."""
    length = embeds.shape[1]
    if attention_mask is not None and attention_mask.ndim == 2:
        positions = compute_position_ids(attention_mask)[:, -length:]
    else:
        positions = torch.arange(length, device=embeds.device)[None] + (0 if cache is None else cache.get_seq_length())
    return positions if starts is None else positions - (positions * starts).cummax(1).values


def attention_arguments(
    config: PreTrainedConfig, embeds: Tensor, attention_mask: Tensor | None, cache: Cache | None, starts: Tensor | None
) -> dict[str, Any]:
    """The mask, or the sequence lengths, that the attention back end takes."""
    if "flash" in get_attention_implementation(config):
        if starts is not None:
            return _flash_lengths(starts, attention_mask, cache)
        if cache is not None and cache.is_compileable:
            return {"attention_mask": _build_static_flash_mask(embeds, attention_mask, cache)}

    same_sequence = None
    if starts is not None:
        sequence, cached = starts.cumsum(1), 0 if cache is None else cache.get_seq_length()

        def same_sequence(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            # What is cached belongs to the row's first sequence.
            return sequence[row, query - cached] == sequence[row, (key - cached).clamp(0, sequence.shape[1] - 1)]

    mask = create_causal_mask(
        config=config,
        inputs_embeds=embeds,
        attention_mask=attention_mask,
        and_mask_function=same_sequence,
        **{CACHE_ARGUMENT: cache},
    )
    return {"attention_mask": mask}


def _build_static_flash_mask(embeds: Tensor, attention_mask: Tensor | None, cache: Cache) -> Tensor:
    """Return a mask over the filled slots of a static cache. Without one, the kernel attends to the empty slots too."""
    filled_length = int(cache.get_seq_length()) + embeds.shape[1]
    if attention_mask is None:
        return embeds.new_ones(len(embeds), filled_length, dtype=torch.bool)
    return attention_mask[:, :filled_length].bool()


def _flash_lengths(starts: Tensor, attention_mask: Tensor | None, cache: Cache | None) -> dict[str, Any]:
    if cache is not None and (cache.is_compileable or cache.get_seq_length() > 0):
        raise InputError("with flash attention, packed sequences cannot use a filled or static cache")
    starts = starts.clone()
    starts[:, 0] = True
    if attention_mask is not None:  # the kernel takes lengths or a mask, so padding becomes sequences of its own
        starts[:, 1:] |= attention_mask[:, 1:] != attention_mask[:, :-1]
    boundaries = nn.functional.pad(starts.flatten().nonzero()[:, 0], (0, 1), value=starts.numel()).int()
    longest = int(boundaries.diff().max())
    return {
        "attention_mask": None,
        "cu_seq_lens_q": boundaries,
        "cu_seq_lens_k": boundaries,
        "max_length_q": longest,
        "max_length_k": longest,
    }


def scaled_down_linear(in_features: int, out_features: int) -> nn.Linear:
    """Marks a layer whose initial weights DeepNet scales down. Quantisers would pass over a subclass."""
    layer = nn.Linear(in_features, out_features)
    layer.is_scaled_down = True  # type: ignore[assignment]
    return layer


class WalshAttention(nn.Module):
    is_causal = True
    num_key_value_groups = 1

    def __init__(self, config: WalshConfig, layer_idx: int) -> None:
        super().__init__()
        self.config, self.layer_idx = config, layer_idx
        self.head_dim = config.hidden_size // config.num_attention_heads
        self.scaling = self.head_dim**-0.5
        self.q_proj = nn.Linear(config.hidden_size, config.hidden_size)
        self.k_proj = nn.Linear(config.hidden_size, config.hidden_size)
        self.v_proj = scaled_down_linear(config.hidden_size, config.hidden_size)
        self.o_proj = scaled_down_linear(config.hidden_size, config.hidden_size)

    def forward(
        self,
        hidden: Tensor,
        attention_mask: Tensor | None = None,
        distance_channels: DistanceChannels | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        query, key, value = (
            project(hidden).view(*hidden.shape[:2], -1, self.head_dim).transpose(1, 2)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        if distance_channels is not None:
            query, key = distance_channels.write_channels(query, key)
        if (cache := kwargs.pop(CACHE_ARGUMENT, None)) is not None:
            key, value = cache.update(key, value, self.layer_idx)
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(
            get_attention_implementation(self.config), eager_attention_forward
        )
        dropout = self.config.attention_dropout if self.training else 0.0
        mixed, weights = attend(
            self, query, key, value, attention_mask, dropout=dropout, scaling=self.scaling, **kwargs
        )
        return self.o_proj(mixed.reshape(*hidden.shape[:2], -1)), weights


class WalshLayer(GradientCheckpointingLayer):
    def __init__(self, config: WalshConfig, layer_idx: int) -> None:
        super().__init__()
        self.residual_scale = config.residual_multiplier
        self.self_attn = WalshAttention(config, layer_idx)
        self.attention_norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.up_proj = scaled_down_linear(config.hidden_size, config.intermediate_size)
        self.activation = ACT2FN[config.hidden_act]
        self.down_proj = scaled_down_linear(config.intermediate_size, config.hidden_size)
        self.mlp_norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.dropout = nn.Dropout(config.hidden_dropout)

    def forward(self, hidden: Tensor, **kwargs: Any) -> Tensor:
        update, _ = self.self_attn(hidden, **kwargs)
        hidden = self.attention_norm(self.dropout(update).add(hidden, alpha=self.residual_scale))
        update = self.down_proj(self.activation(self.up_proj(hidden)))
        return self.mlp_norm(self.dropout(update).add(hidden, alpha=self.residual_scale))


class FusedWalshLayer:
    """`WalshLayer` for decoding, written with `FusedOps`."""

    def __init__(self, layer: Any, activation: str) -> None:
        attention, self.layer = layer.self_attn, layer
        self.qkv_proj = FusedLinear.from_modules(attention.q_proj, attention.k_proj, attention.v_proj)
        self.o_proj = FusedLinear.from_modules(attention.o_proj, residual_scale=layer.residual_scale)
        self.up_proj = FusedLinear.from_modules(layer.up_proj, activation=activation)
        self.down_proj = FusedLinear.from_modules(layer.down_proj, residual_scale=layer.residual_scale)

    def __call__(
        self,
        ops: FusedOps,
        hidden: Tensor,
        channels: DistanceChannels | None,
        buffer: Tensor,
        key_count: int,
        plan: AttentionPlan,
    ) -> Tensor:
        query, key, value = ops.project(hidden, self.qkv_proj)
        if channels is not None:
            heads = (states.unflatten(2, (-1, buffer.shape[4])).transpose(1, 2) for states in (query, key))
            query, key = (states.transpose(1, 2).flatten(2).contiguous() for states in channels.write_channels(*heads))
        query = ops.rotate_and_cache((query, key, value), buffer, plan.query_indices)
        keys, values = buffer.narrow(3, 0, key_count)
        attn_output = ops.attend(query, keys, values, plan, self.layer.self_attn.scaling).flatten(2)
        hidden = self.layer.attention_norm(ops.project(attn_output, self.o_proj, residual=hidden)[0])
        (activations,) = ops.project(hidden, self.up_proj)
        return self.layer.mlp_norm(ops.project(activations, self.down_proj, residual=hidden)[0])


class WalshPreTrainedModel(PreTrainedModel):
    config_class = WalshConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules = ["WalshLayer"]
    _skip_keys_device_placement = [CACHE_ARGUMENT]
    _can_record_outputs = {"hidden_states": WalshLayer, "attentions": WalshAttention}
    _supports_flash_attn = _supports_sdpa = _supports_attention_backend = _can_compile_fullgraph = True

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Linear):
            gain = (8 * self.config.num_hidden_layers) ** -0.25 if hasattr(module, "is_scaled_down") else 1.0
            initialization.xavier_uniform_(module.weight, gain=gain)
            initialization.zeros_(module.bias)
        elif isinstance(module, nn.Embedding):
            initialization.normal_(module.weight, std=self.config.hidden_size**-0.5)
        else:
            super()._init_weights(module)


class WalshModel(WalshPreTrainedModel):
    def __init__(self, config: WalshConfig) -> None:
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(WalshLayer(config, index) for index in range(config.num_hidden_layers))
        self.gradient_checkpointing = False
        mark_original_modules(self)
        self.post_init()

    @merge_with_config_defaults
    @capture_outputs
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        cache: Cache | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        if (input_ids is None) == (inputs_embeds is None):
            raise InputError("give exactly one of input_ids and inputs_embeds")
        embeds = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        cache = past_key_values if cache is None else cache
        if use_cache and cache is None:
            cache = DynamicCache(config=self.config)

        starts = packed_starts(embeds, position_ids, attention_mask, kwargs.get("cu_seq_lens_q"))
        if position_ids is None:
            position_ids = count_positions(embeds, attention_mask, cache, starts)
        kwargs |= attention_arguments(self.config, embeds, attention_mask, cache, starts) | {CACHE_ARGUMENT: cache}

        _validate_positions(position_ids, self.config)
        hidden = add_positions(embeds, position_ids, self.config)
        layer_channels = compute_distance_channels(position_ids, self.config, hidden.dtype)
        for layer, distance_channels in zip(self.layers, layer_channels, strict=True):
            hidden = layer(hidden, distance_channels=distance_channels, **kwargs)
        return BaseModelOutputWithPast(last_hidden_state=hidden, **{CACHE_ARGUMENT: cache})


class WalshForCausalLM(FusedDecodingMixin, WalshPreTrainedModel, GenerationMixin):
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: WalshConfig) -> None:
        super().__init__(config)
        self.model = WalshModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size)
        self.post_init()

    def can_fuse_layers(self) -> bool:
        return self.config.hidden_act in ACTIVATIONS and can_bypass_modules(self, [self.model, self.lm_head])

    def build_decoder(self, ops: FusedOps, cache: Cache, attention_mask: Tensor, position_offsets: Tensor) -> Decoder:
        layers = [FusedWalshLayer(layer, self.config.hidden_act) for layer in self.model.layers]
        lm_head, key_bias = FusedLinear.from_modules(self.lm_head), build_key_bias(attention_mask)

        def step(token_ids: Tensor, cache_indices: Tensor, key_count: int) -> Tensor:
            position_ids, plan = (
                cache_indices + position_offsets,
                AttentionPlan(cache_indices, key_bias, len(cache_indices)),
            )
            hidden = add_positions(self.model.embed_tokens(token_ids), position_ids, self.config)
            layer_channels = compute_distance_channels(position_ids, self.config, hidden.dtype)
            for layer, channels, cache_layer in zip(layers, layer_channels, cache.layers, strict=True):
                hidden = layer(ops, hidden, channels, cache_layer.buffer, key_count, plan)
            return ops.project(hidden, lm_head)[0]

        # From that length on, `forward` runs, and rejects the position.
        return Decoder(step, cache, self.config.max_position_embeddings - int(position_offsets.max()))

    @with_decoder
    @with_cpu_kernels
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        cache: Cache | None = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        outputs = self.model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            inputs_embeds=inputs_embeds,
            use_cache=use_cache,
            cache=past_key_values if cache is None else cache,
            **kwargs,
        )
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits = self.lm_head(outputs.last_hidden_state[:, kept])
        loss = None if labels is None else self.loss_function(logits, labels, self.config.vocab_size, **kwargs)
        return CausalLMOutputWithPast(
            loss=loss,
            logits=logits,
            hidden_states=outputs.hidden_states,
            attentions=outputs.attentions,
            **{CACHE_ARGUMENT: outputs.get(CACHE_ARGUMENT)},
        )
