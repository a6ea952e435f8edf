"""Connects `Decoder` to transformers' `generate`.

The loop still requests one token at a time, so sampling, logits processors, streamers and stopping criteria are
unaffected.

B batch size.
"""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import Cache, GenerationConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from .compat import (
    CACHE_ARGUMENT,
    accept_either_cache_name,
    is_forward_replaced,
)
from .cpu_kernels import Precision
from .decoding import Decoder
from .errors import InputError
from .fused_ops import FusedOps
from .kv_cache import MAX_SPARE_POSITIONS, is_preallocated, preallocate_cache
from .op_selection import select_ops, uses_fused_ops
from .tensor_ops import compute_position_ids

# Any other argument of `forward` asks for something that fused layers do not do.
FUSED_ARGUMENTS = {CACHE_ARGUMENT, "use_cache", "position_ids", "logits_to_keep"}


@dataclass
class DecodingState:
    """The state of one `generate` call."""

    max_new_tokens: int
    decode_int8: bool
    ops: FusedOps | None  # None if the call must run the base model's code
    can_fuse: bool
    decoder: Decoder | None = None

    @property
    def decode_ops(self) -> FusedOps:
        assert self.ops is not None
        return self.ops.with_precision(Precision.INT8_WEIGHTS if self.decode_int8 else Precision.FULL)


# Not on the model, which threads share, nor among the model's arguments, which an assistant model inherits.
_decoding_state: ContextVar[DecodingState | None] = ContextVar("decoding_state", default=None)


def get_generation_setting(
    name: str, model: PreTrainedModel, generation_config: GenerationConfig | None, kwargs: dict[str, Any]
) -> Any:
    """Return the value of a setting as `generate` resolves it, or None."""
    if name in kwargs:
        return kwargs[name]
    values = (getattr(config, name, None) for config in (generation_config, model.generation_config))
    return next((value for value in values if value is not None), None)


def has_virtual_tokens(model: PreTrainedModel) -> bool:
    """PEFT's prompt and prefix tuning rewrite each step's inputs, and expect one position per token."""
    owner = getattr(model.prepare_inputs_for_generation, "__self__", None)
    return getattr(getattr(owner, "active_peft_config", None), "is_prompt_learning", False)


def with_decoder(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a causal model's `forward`, so that it runs the `decoder` that `prepare_decoder_inputs` passes."""

    @functools.wraps(forward)
    def wrapper(self: Any, *args: Any, decoder: Decoder | None = None, **kwargs: Any) -> Any:
        if decoder is None:
            return forward(self, *args, **kwargs)
        return CausalLMOutputWithPast(logits=decoder(kwargs["input_ids"]), **{CACHE_ARGUMENT: decoder.cache})

    return wrapper


class FusedDecodingMixin(PreTrainedModel):
    """Adds `Decoder` to a causal model, and the argument `decode_int8` to its `generate`."""

    def can_fuse_layers(self) -> bool:
        raise NotImplementedError

    def build_decoder(self, ops: FusedOps, cache: Cache, attention_mask: Tensor, position_offsets: Tensor) -> Decoder:
        """A token's position is its cache index plus its sequence's entry in `position_offsets` [B, 1]."""
        raise NotImplementedError

    def get_decoding_state(self) -> DecodingState | None:
        return _decoding_state.get()

    def generate(
        self, inputs: Tensor | None = None, generation_config: GenerationConfig | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        """transformers' `generate`. With `decode_int8=True`, a model on the CPU decodes with int8 weights."""
        return self.generate_with_state(inputs, generation_config, args, kwargs)

    def generate_with_state(
        self,
        inputs: Tensor | None,
        generation_config: GenerationConfig | None,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        is_base_model: bool = False,
    ) -> Any:
        accept_either_cache_name(kwargs)
        get_setting = functools.partial(
            get_generation_setting, model=self, generation_config=generation_config, kwargs=kwargs
        )
        decode_int8 = get_setting("decode_int8") or False
        if not isinstance(decode_int8, bool) or (decode_int8 and self.device.type != "cpu"):
            raise InputError(f"decode_int8 must be False, or True on the CPU, not {decode_int8!r} on {self.device}")
        ops = None
        if (decode_int8 or not is_base_model) and not has_virtual_tokens(self):
            ops = FusedOps() if get_setting("disable_compile") else select_ops(self)
        needs_modules = any(map(get_setting, ("output_attentions", "output_hidden_states", "disable_compile")))
        can_fuse = ops is not None and not needs_modules and not is_forward_replaced(self) and self.can_fuse_layers()
        max_new_tokens = min(get_setting("max_new_tokens") or MAX_SPARE_POSITIONS, MAX_SPARE_POSITIONS)
        kwargs.pop("decode_int8", None)
        outer_state = _decoding_state.set(DecodingState(max_new_tokens, decode_int8, ops, can_fuse))
        try:
            return super().generate(inputs, generation_config, *args, **kwargs)
        finally:
            _decoding_state.reset(outer_state)

    def preallocate_for_prompt(self, cache: Cache | None, prompt_length: int) -> None:
        if (state := _decoding_state.get()) is not None and state.ops is not None and cache is not None:
            preallocate_cache(cache, self.config.num_hidden_layers, prompt_length + state.max_new_tokens)

    def can_fuse_step(self, kwargs: dict[str, Any]) -> bool:
        """Return whether fused layers can run a step with these arguments of `forward`."""
        state, cache = _decoding_state.get(), kwargs.get(CACHE_ARGUMENT)
        if state is None or not state.can_fuse or cache is None or not is_preallocated(cache):
            return False
        return all(value is None or value is False for name, value in kwargs.items() if name not in FUSED_ARGUMENTS)

    def prepare_decoder_inputs(
        self, input_ids: Tensor, kwargs: dict[str, Any], build_decoder: Callable[[FusedOps, Cache], Decoder]
    ) -> dict[str, Any] | None:
        """Return the arguments of `forward` for a step of one token through the decoder, or None if it cannot run."""
        state, cache = _decoding_state.get(), kwargs.get(CACHE_ARGUMENT)
        if state is None or cache is None or not self.can_fuse_step(kwargs) or not cache.get_seq_length():
            return None
        if state.decoder is None or state.decoder.cache is not cache:
            state.decoder = build_decoder(state.decode_ops, cache)
        if cache.get_seq_length() >= state.decoder.max_cache_length:
            return None
        return {"input_ids": input_ids, "decoder": state.decoder}

    def get_linear_selector_inputs(self) -> dict[str, Any]:
        """Return the arguments of `forward` that make a decode step through the modules use int8 weights."""
        state = _decoding_state.get()
        if state is None or state.ops is None or not state.decode_int8 or any(map(is_forward_replaced, self.modules())):
            return {}
        return {"linear_selector": state.decode_ops.selector}

    def prepare_inputs_for_generation(
        self,
        input_ids: Tensor,
        next_sequence_length: int | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        **kwargs: Any,
    ) -> dict[str, Any]:
        def build_decoder(ops: FusedOps, cache: Cache) -> Decoder:
            cache_length = cache.get_seq_length()
            mask = input_ids.new_ones(len(input_ids), cache_length + 1) if attention_mask is None else attention_mask
            position_ids = compute_position_ids(mask) if kwargs.get("position_ids") is None else kwargs["position_ids"]
            offsets = (position_ids[:, -1:] - cache_length).expand(len(input_ids), 1)
            return self.build_decoder(ops, cache, mask.to(self.device), offsets.to(self.device))

        is_decoding = next_sequence_length == 1 and not kwargs.get("is_first_iteration")
        has_2d_mask = attention_mask is None or (isinstance(attention_mask, Tensor) and attention_mask.ndim == 2)
        if not is_decoding and uses_fused_ops(self):
            prompt = input_ids if inputs_embeds is None else inputs_embeds
            self.preallocate_for_prompt(kwargs.get(CACHE_ARGUMENT), prompt.shape[1])
        elif is_decoding and has_2d_mask and (inputs := self.prepare_decoder_inputs(input_ids, kwargs, build_decoder)):
            return inputs
        kwargs |= {"attention_mask": attention_mask, "inputs_embeds": inputs_embeds}
        inputs = super().prepare_inputs_for_generation(input_ids, next_sequence_length=next_sequence_length, **kwargs)
        return inputs | self.get_linear_selector_inputs() if is_decoding else inputs
