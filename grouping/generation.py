"""`generate` for grouped models.

transformers' loop runs on the full token IDs, so streamers, stopping criteria, logits processors, prompt lookup and
assistant models see their usual inputs. Only `prepare_inputs_for_generation` maps tokens to the backbone's positions.
"""

import math
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, GenerationConfig, PreTrainedConfig, PreTrainedModel, StaticCache

from ..common.choices import NAMED_RATIOS
from ..common.compat import CACHE_ARGUMENT, accept_either_cache_name
from ..common.cpu_kernels import with_cpu_kernels
from ..common.decoding import Decoder
from ..common.errors import InputError
from ..common.fused_ops import FusedOps
from ..common.generation import FusedDecodingMixin, get_generation_setting, has_virtual_tokens, with_decoder
from ..common.kv_cache import crop_cache, is_preallocated
from ..common.op_selection import can_bypass_modules
from ..common.tensor_ops import compute_position_ids
from .configuration import GroupSettings
from .execution_plan import ExecutionPlanner
from .model import GROUP_ARGUMENTS, with_prompt_length
from .plan import GroupedPrompt
from .prefill import build_decoder, split_into_chunks
from .prefix_cache import PromptCacheLayout, crop_to_reusable_prefix, get_cache_metadata, set_cache_metadata

DEFAULT_MAX_NEW_TOKENS = 20  # as in transformers
# Static caches come in few sizes, because each size is compiled separately.
STATIC_CACHE_STEP = 64
MAX_CACHED_EMBEDDING_BLOCKS = 64  # over 200,000 tokens of prose


@dataclass
class _GenerationCall:
    layout: PromptCacheLayout
    has_full_input_ids: bool  # and not only the tokens that follow a cache
    chunk_size: int | None = None
    has_prefilled: bool = False
    cache: Cache | None = None
    planner: ExecutionPlanner | None = None
    position_offsets: Tensor | None = None  # [B, 1]: a generated token's position minus its cache index


_current_call: ContextVar[_GenerationCall | None] = ContextVar("grouped_generate_call", default=None)


def _get_removed_count() -> int:
    call = _current_call.get()
    return 0 if call is None else call.layout.removed_count


def _crop_rejected_drafts(cache: Cache, length: int) -> None:
    """transformers 5.6 crops them to a length in tokens, which a grouped cache never reaches."""
    if not cache.is_compileable:
        crop_cache(cache, length)


def _infer_attention_mask(input_ids: Tensor, pad_token_id: int | None, eos_token_id: int | list[int] | None) -> Tensor:
    """As in transformers, the pad token is padding unless it is also an EOS token."""
    if pad_token_id is None or (eos_token_id is not None and pad_token_id in torch.as_tensor(eos_token_id)):
        return torch.ones_like(input_ids)
    return (input_ids != pad_token_id).long()


class GroupedCausalLM(FusedDecodingMixin):
    """Precedes the backbone's causal model among a grouped model's bases."""

    base_model_class: type[PreTrainedModel]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if GroupedCausalLM in cls.__bases__:
            cls.config_class = cls.base_model_class.config_class
            cls.forward = with_decoder(with_cpu_kernels(with_prompt_length(cls.forward)))

    def __init__(self, config: PreTrainedConfig) -> None:
        with torch.device("meta"):  # the parent's constructor builds a backbone of its own
            super().__init__(config)
        self.model = self.base_model_class(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def group(self, input_ids: Tensor, attention_mask: Tensor | None = None, **options: Any) -> GroupedPrompt:
        """Plan a batch of prompts. `GroupedModelMixin.group` documents the options."""
        return self.model.group(input_ids, attention_mask, **options)

    def can_fuse_layers(self) -> bool:
        return self.model.can_fuse_layers() and can_bypass_modules(self, [self.lm_head])

    def build_decoder(self, ops: FusedOps, cache: Cache, attention_mask: Tensor, position_offsets: Tensor) -> Decoder:
        return build_decoder(
            self, ExecutionPlanner(self.model, attention_mask, ops, True), ops, cache, position_offsets
        )

    def init_continuous_batching(
        self, generation_config: GenerationConfig | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        """`generate_batch` calls this. It runs the base model, so settings that group tokens are rejected."""
        overrides = {
            name: get_generation_setting(name, self, generation_config, {}) for name in GroupSettings.__annotations__
        }
        self.config.group_settings(**overrides).reject_grouping("generate_batch", "or call generate")
        return super().init_continuous_batching(generation_config, *args, **kwargs)

    def generate_batch(self, *args: Any, **kwargs: Any) -> Any:
        overrides = {name: kwargs.pop(name, None) for name in GroupSettings.__annotations__}
        if any(value is not None for value in overrides.values()):
            self.config.group_settings(**overrides).reject_grouping("generate_batch", "or call generate")
        return super().generate_batch(*args, **kwargs)

    @torch.no_grad()
    def generate(
        self, inputs: Tensor | None = None, generation_config: GenerationConfig | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        """transformers' `generate`, with `decode_int8` and the options of `group`, except `prompt_length`."""
        accept_either_cache_name(kwargs)
        get_setting = partial(get_generation_setting, model=self, generation_config=generation_config, kwargs=kwargs)
        options = {name: value for name in GROUP_ARGUMENTS if (value := get_setting(name)) is not None}
        for name in GROUP_ARGUMENTS:
            kwargs.pop(name, None)
        if "prompt_length" in kwargs:
            raise InputError("prompt_length is an argument of forward: all of generate's input is the prompt")
        input_ids, call = kwargs.get("input_ids") if inputs is None else inputs, None
        if input_ids is not None and kwargs.get("inputs_embeds") is None and not has_virtual_tokens(self):
            call = self._begin_call(input_ids, options, get_setting, kwargs)
        elif options.get("group_ratio", 1) not in (1, *NAMED_RATIOS):
            raise InputError("group_ratio needs the prompt as input_ids, without inputs_embeds or virtual tokens")

        ratio = (
            options.get("group_ratio", self.config.group_ratio) if call is None else call.layout.settings.group_ratio
        )
        outer_call = _current_call.set(call)
        try:
            output = self.generate_with_state(inputs, generation_config, args, kwargs, is_base_model=ratio == 1)
        finally:
            _current_call.reset(outer_call)
        if call is not None and call.layout.grouped is not None and call.cache is not None:
            _crop_rejected_drafts(
                call.cache, getattr(output, "sequences", output).shape[1] - 1 - call.layout.removed_count
            )
        return output

    def _begin_call(
        self, input_ids: Tensor, options: dict[str, Any], get_setting: Any, kwargs: dict[str, Any]
    ) -> _GenerationCall:
        """Plan the prompt, crop the cache, and adjust `kwargs` for transformers' `generate`."""
        mask, cache = kwargs.get("attention_mask"), kwargs.get(CACHE_ARGUMENT)
        if mask is None:
            mask = _infer_attention_mask(input_ids, get_setting("pad_token_id"), get_setting("eos_token_id"))
        has_full_input_ids = cache is None or cache.get_seq_length() == 0 or mask.shape == input_ids.shape
        layout = self._build_layout(input_ids, mask, cache, options, has_full_input_ids)
        call = _GenerationCall(layout, has_full_input_ids)
        if cache is not None and has_full_input_ids:
            if not self.config.has_same_rope_scaling(
                int(cache.get_seq_length()), input_ids.shape[1] - layout.removed_count
            ):
                crop_cache(cache, 0)
            repeats = max(get_setting("num_beams") or 1, get_setting("num_return_sequences") or 1)
            crop_to_reusable_prefix(cache, layout, input_ids, repeats)
            if layout.grouped is None and cache.get_seq_length() > 0:
                kwargs |= {"attention_mask": mask, "prefill_chunk_size": None}  # or all tokens would be prefilled again
        if layout.grouped is not None:
            if get_setting("token_healing") or get_setting("cache_implementation") == "paged":
                raise InputError("token_healing and the paged cache cannot read a grouped prompt: pass group_ratio=1")
            if chunk_size := get_setting("prefill_chunk_size"):
                call.chunk_size, kwargs["prefill_chunk_size"] = chunk_size, None  # transformers would split the tokens
            if get_setting("max_length") is None and get_setting("max_new_tokens") is None:
                kwargs["max_new_tokens"] = DEFAULT_MAX_NEW_TOKENS  # transformers would limit tokens, not positions
        return call

    def _build_layout(
        self, input_ids: Tensor, mask: Tensor, cache: Cache | None, options: dict[str, Any], has_full_input_ids: bool
    ) -> PromptCacheLayout:
        """Return the cache's layout if this call continues its completion, and otherwise a new one."""
        overrides = {name: options[name] for name in GroupSettings.__annotations__ if name in options}
        settings = self.config.group_settings(**overrides)
        masks = {name: value for name, value in options.items() if name not in overrides} | {"attention_mask": mask}
        masks = {name: torch.as_tensor(value).to(input_ids.device).bool().clone() for name, value in masks.items()}
        metadata = get_cache_metadata(cache)
        if not has_full_input_ids:
            grouped = metadata and metadata.layout.grouped
            if grouped and (grouped.folded.any() or grouped.is_merged or grouped.focus_bias is not None):
                raise InputError("to continue from a grouped cache, pass all the ids, not only the new ones")
            return PromptCacheLayout(input_ids, settings, masks, None)
        if metadata is not None and metadata.is_continued_by(
            input_ids, overrides, masks, self.config.turn_markers or {}
        ):
            return metadata.layout

        grouped, embedding_cache = None, dict(metadata.layout.embedding_cache) if metadata else {}
        if self.model.grouper.needs_plan(input_ids.shape[1], settings, self.model):
            grouped = self.group(input_ids, mask, known_vectors=embedding_cache, **options)
            grouped = None if grouped.is_unmodified else grouped
        self._check_context_length(mask if grouped is None else grouped.attention_mask, mask)
        embedding_cache = dict(list(embedding_cache.items())[-MAX_CACHED_EMBEDDING_BLOCKS:])
        return PromptCacheLayout(input_ids.clone(), settings, masks, grouped, embedding_cache)

    def _check_context_length(self, position_mask: Tensor, token_mask: Tensor) -> None:
        if position_mask.shape[1] <= (context_length := self.config.context_window):
            return
        batch_index = int(position_mask.sum(1).argmax())
        position_count, token_count = int(position_mask[batch_index].sum()), int(token_mask[batch_index].sum())
        if position_count > context_length:
            ratio = max(math.ceil(token_count / context_length), token_count // position_count) + 1
            raise InputError(
                f"the prompt of {token_count} tokens takes {position_count} positions, but the backbone's window is "
                f'{context_length}: shorten it, or set the ratio to "fit", or to {ratio} or more'
            )

    def prepare_inputs_for_generation(
        self,
        input_ids: Tensor,
        next_sequence_length: int | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        **kwargs: Any,
    ) -> dict[str, Any]:
        call, cache = _current_call.get(), kwargs.get(CACHE_ARGUMENT)
        if call is not None and cache is not None:
            call.cache = cache
            set_cache_metadata(cache, call.layout, input_ids if call.has_full_input_ids else None)
        if call is None or call.layout.grouped is None:
            kwargs |= {"attention_mask": attention_mask, "inputs_embeds": inputs_embeds}
            return self._prepare_ungrouped_inputs(call, input_ids, next_sequence_length, kwargs)

        length = input_ids.shape[1] - call.layout.removed_count
        if cache is not None and not self.config.has_same_rope_scaling(int(cache.get_seq_length()), length):
            crop_cache(cache, 0)
        elif cache is not None and call.has_prefilled and next_sequence_length is not None:
            return self._prepare_decode_inputs(call, input_ids, next_sequence_length, kwargs)
        return self._prepare_prefill_inputs(call, input_ids, attention_mask, kwargs)

    def _prepare_ungrouped_inputs(
        self, call: _GenerationCall | None, input_ids: Tensor, new_token_count: int | None, kwargs: dict[str, Any]
    ) -> dict[str, Any]:
        cache = kwargs.get(CACHE_ARGUMENT)
        if call is not None and call.has_full_input_ids and not call.has_prefilled and cache is not None:
            # With drafts, transformers would prefill all tokens again on top of a filled cache.
            call.has_prefilled, cached_length = True, int(cache.get_seq_length())
            new_token_count = input_ids.shape[1] - cached_length if cached_length else new_token_count
        inputs = super().prepare_inputs_for_generation(input_ids, next_sequence_length=new_token_count, **kwargs)
        if call is not None and call.has_full_input_ids and "decoder" not in inputs:
            return self._fuse_dense_prefill(inputs)
        return inputs

    def _fuse_dense_prefill(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Return `inputs` with a plan for the fused layers, if those can run the step."""
        state, token_ids, mask = self.get_decoding_state(), inputs["input_ids"], inputs.get("attention_mask")
        others = {name: value for name, value in inputs.items() if name not in ("input_ids", "attention_mask")}
        if state is None or state.ops is None or others.get("position_ids") is None or not self.can_fuse_step(others):
            return inputs
        start = inputs[CACHE_ARGUMENT].get_seq_length()
        stop = start + token_ids.shape[1]
        mask = token_ids.new_ones(len(token_ids), stop) if mask is None else mask
        plan = ExecutionPlanner(self.model, mask, state.ops, can_fuse=True).build_prefill_plan(start, stop)
        others["position_ids"] = others["position_ids"].expand_as(token_ids)
        return others | {"inputs_embeds": self.model.embed_tokens(token_ids), "execution_plan": plan}

    def _prepare_prefill_inputs(
        self, call: _GenerationCall, input_ids: Tensor, attention_mask: Tensor | None, kwargs: dict[str, Any]
    ) -> dict[str, Any]:
        """Prefill every chunk but the last, and return the arguments of `forward` for that one."""
        grouped, cache, state = call.layout.grouped, kwargs.get(CACHE_ARGUMENT), self.get_decoding_state()
        assert grouped is not None and state is not None and state.ops is not None
        prompt_length, repeats = call.layout.prompt_ids.shape[1], len(input_ids) // len(grouped.ids)
        completion_ids = input_ids[:, prompt_length:].to(grouped.ids.device)
        completion_mask = (
            torch.ones_like(completion_ids) if attention_mask is None else attention_mask[:, prompt_length:]
        )
        mask = torch.cat([grouped.attention_mask.repeat_interleave(repeats, 0), completion_mask.to(completion_ids)], 1)
        position_ids, length, position_count = compute_position_ids(mask), mask.shape[1], grouped.ids.shape[1]

        self.preallocate_for_prompt(cache, length)
        can_fuse = state.can_fuse and (cache is None or is_preallocated(cache))
        planner = ExecutionPlanner.from_grouped_prompt(self.model, grouped, mask, state.ops, can_fuse)
        call.planner, call.position_offsets, call.has_prefilled = planner, mask.sum(1, keepdim=True) - length, True

        def build_inputs(start: int, stop: int, **plan_options: Any) -> dict[str, Any]:
            embeds = grouped.inputs_embeds[:, start:stop]
            embeds = embeds.repeat_interleave(repeats, 0) if repeats > 1 else embeds
            if stop > position_count:
                completion_embeds = self.model.embed_tokens(completion_ids[:, max(start - position_count, 0) :])
                embeds = torch.cat([embeds, completion_embeds], 1)
            plan = planner.build_prefill_plan(start, stop, **plan_options)
            return kwargs | {
                "inputs_embeds": embeds,
                "position_ids": position_ids[:, start:stop],
                "execution_plan": plan,
            }

        start = 0 if cache is None else int(cache.get_seq_length())
        output_attentions = self.model.get_output_setting("output_attentions", kwargs)
        if (
            cache is not None
            and not output_attentions
            and not self.model.get_output_setting("output_hidden_states", kwargs)
        ):
            for chunk in split_into_chunks(planner, start, position_count, call.chunk_size)[:-1]:
                self(**build_inputs(*chunk, final_position_ids=position_ids[:, -1:]))
                start = chunk[1]
        return build_inputs(start, length, output_attentions=output_attentions)

    def _prepare_decode_inputs(
        self, call: _GenerationCall, input_ids: Tensor, new_token_count: int, kwargs: dict[str, Any]
    ) -> dict[str, Any]:
        planner, offsets, length = call.planner, call.position_offsets, input_ids.shape[1] - call.layout.removed_count
        assert planner is not None and offsets is not None
        _crop_rejected_drafts(kwargs[CACHE_ARGUMENT], length - new_token_count)
        if new_token_count == 1 and planner.can_fuse:
            build = partial(build_decoder, self, planner, position_offsets=offsets)
            if inputs := self.prepare_decoder_inputs(input_ids, kwargs, build):
                return inputs
        cache_indices = torch.arange(length - new_token_count, length, device=offsets.device)
        output_attentions = self.model.get_output_setting("output_attentions", kwargs)
        plan = planner.build_decode_plan(cache_indices, length, output_attentions=output_attentions)
        embeds = self.model.embed_tokens(input_ids[:, -new_token_count:].to(offsets.device))
        inputs = {"inputs_embeds": embeds, "position_ids": cache_indices + offsets, "execution_plan": plan}
        return kwargs | inputs | self.get_linear_selector_inputs()

    def _prepare_static_cache(self, cache_implementation: str, max_cache_len: int, **_: Any) -> Cache:
        """Sized in positions. Always a new one, because threads would share one that the model kept."""
        step_count = math.ceil((max_cache_len - _get_removed_count()) / STATIC_CACHE_STEP)
        offloading = "offloaded" in cache_implementation
        return StaticCache(config=self.config, max_cache_len=step_count * STATIC_CACHE_STEP, offloading=offloading)

    def _get_stopping_criteria(self, *args: Any, **kwargs: Any) -> Any:
        """Warn about the context length when positions, not tokens, reach it."""
        criteria = super()._get_stopping_criteria(*args, **kwargs)
        if criteria and getattr(criteria[0], "max_position_embeddings", None) == self.config.max_position_embeddings:
            criteria[0].max_position_embeddings = self.config.context_window + _get_removed_count()
        return criteria
