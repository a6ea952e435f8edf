"""Adds `group` to a backbone, and the arguments `prompt_length` and `execution_plan` to its `forward`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, initialization

from ..common.choices import NAMED_RATIOS
from ..common.compat import CACHE_ARGUMENT, accept_either_cache_name, is_forward_replaced
from ..common.errors import InputError
from ..common.fused_ops import ACTIVATIONS, FusedOps
from ..common.kv_cache import preallocate_cache
from ..common.op_selection import can_bypass_modules, select_ops
from .configuration import GroupSettings
from .execution_plan import ExecutionPlan, ExecutionPlanner
from .lora import is_lora_hook
from .plan import GroupedPrompt
from .prefill import run_backbone
from .projection import Projection
from .retrieval.sentence_encoder import KnownVectors
from .retrieval.token_table import TokenTable

GROUP_ARGUMENTS = ("protected_mask", "request_mask", *GroupSettings.__annotations__)
IGNORED_LABEL = -100
FORMAT_1_TRACE = "grouper.policies.relevance.thin.trace.weight"  # nothing reads it


class GroupedModelMixin(PreTrainedModel):
    """Precedes the backbone's base model among a grouped model's bases."""

    _keys_to_ignore_on_load_unexpected = (FORMAT_1_TRACE,)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if any(base.__module__.startswith("transformers.models.") for base in cls.__bases__):
            cls.forward = with_prompt_length(with_execution_plan(cls.forward))

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, Projection):
            initialization.normal_(module.weight, std=0.0 if module.zero_init else self.config.initializer_range)
        elif isinstance(module, TokenTable):
            for buffer in module.buffers():
                initialization.zeros_(buffer)
        else:
            super()._init_weights(module)

    def select_ops(self) -> FusedOps:
        return select_ops(self)

    def can_fuse_layers(self) -> bool:
        config = self.config
        if not (config.supports_fused_layers and config.has_static_rope and config.hidden_act in ACTIVATIONS):
            return False
        modules = [self.embed_tokens, self.rotary_emb, self.layers, self.norm]
        return not is_forward_replaced(self) and can_bypass_modules(self, modules, is_lora_hook)

    def get_output_setting(self, name: str, kwargs: dict[str, Any]) -> bool:
        """Return the argument `name` of `forward`, such as `output_attentions`, or else the config's value."""
        return bool(getattr(self.config, name) if kwargs.get(name) is None else kwargs[name])

    def group(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        *,
        prompt_length: int | Tensor | None = None,
        protected_mask: Tensor | None = None,
        request_mask: Tensor | None = None,
        known_vectors: KnownVectors | None = None,
        **settings: Any,
    ) -> GroupedPrompt:
        """Plan a batch of prompts.

        Args:
            prompt_length: the number of leading tokens that are prompt, including left padding, for the batch or for
                each sequence. All by default.
            protected_mask: further tokens that must not be grouped.
            request_mask: the query's tokens. By default the model finds them.
            known_vectors: sentence embeddings and merged states from an earlier call. New ones are added to it.
            settings: `group_ratio`, `group_policy`, `group_threshold` or `group_focus`, overriding the config's.
        """
        input_ids = input_ids.to(self.grouper.table.flags.device)
        batch_size, seq_len = input_ids.shape

        def validate_mask(name: str, mask: Tensor | None, default: bool) -> Tensor:
            if mask is None:
                return torch.full_like(input_ids, default, dtype=torch.bool)
            mask = torch.atleast_2d(torch.as_tensor(mask, device=input_ids.device))
            if mask.shape != input_ids.shape:
                raise InputError(f"{name} has shape {list(mask.shape)}, but input_ids has {list(input_ids.shape)}")
            return mask.bool()

        lengths = torch.as_tensor(seq_len if prompt_length is None else prompt_length, device="cpu").flatten().tolist()
        if len(lengths) not in (1, batch_size) or not all(0 <= length <= seq_len for length in lengths):
            raise InputError(f"prompt_length must be a number from 0 to {seq_len}, or one per sequence, not {lengths}")
        return self.grouper.build_inputs(
            self,
            input_ids,
            validate_mask("attention_mask", attention_mask, True),
            lengths * (batch_size // len(lengths)),
            self.config.group_settings(**settings),
            validate_mask("protected_mask", protected_mask, False),
            validate_mask("request_mask", request_mask, False),
            {} if known_vectors is None else known_vectors,
        )

    def build_execution_plan(self, grouped: GroupedPrompt, kwargs: dict[str, Any]) -> ExecutionPlan:
        """Return the plan for one `forward` over all of `grouped`, with the arguments `kwargs`."""
        output_attentions, length = self.get_output_setting("output_attentions", kwargs), grouped.ids.shape[1]
        needs_modules = output_attentions or self.get_output_setting("output_hidden_states", kwargs)
        can_fuse = not (needs_modules or torch.is_grad_enabled()) and self.can_fuse_layers()
        if can_fuse and (cache := kwargs.get(CACHE_ARGUMENT)) is not None:
            can_fuse = preallocate_cache(cache, len(self.layers), length)
        planner = ExecutionPlanner.from_grouped_prompt(
            self, grouped, grouped.attention_mask, self.select_ops(), can_fuse
        )
        return planner.build_prefill_plan(0, length, output_attentions=output_attentions)


def with_execution_plan(base_forward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(base_forward)
    def forward(self: PreTrainedModel, *args: Any, execution_plan: ExecutionPlan | None = None, **kwargs: Any) -> Any:
        if execution_plan is None:
            return base_forward(self, *args, **kwargs)
        return run_backbone(self, base_forward, execution_plan, **kwargs)

    return forward


def with_prompt_length(base_forward: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate `forward`, so that it groups first if it gets `prompt_length`, with the other arguments of `group`.

    Its outputs then have one entry per position. Counted from the right, those after the prompt match the tokens.
    """
    signature = inspect.signature(base_forward)
    *named, var_keyword = signature.parameters.values()

    @functools.wraps(base_forward)
    def forward(self: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        accept_either_cache_name(kwargs)
        options = {name: kwargs.pop(name, None) for name in ("prompt_length", *GROUP_ARGUMENTS)}
        if options["prompt_length"] is None:
            if options["group_ratio"] not in (None, 1, *NAMED_RATIOS):
                raise InputError("forward groups only when it gets prompt_length as well as group_ratio")
            return base_forward(self, *args, **kwargs)

        kwargs |= {parameter.name: value for parameter, value in zip(named[1:], args, strict=False)}
        cache = kwargs.get(CACHE_ARGUMENT)
        if kwargs.get("input_ids") is None or (cache is not None and cache.get_seq_length() > 0):
            raise InputError("prompt_length needs the whole prompt as input_ids, and no filled cache")
        grouped = self.base_model.group(kwargs.pop("input_ids"), kwargs.get("attention_mask"), **options)
        if (labels := kwargs.get("labels")) is not None:
            index = grouped.token_index.to(labels.device)
            # A sequence's first token has no predecessor, although left padding may now precede it.
            kwargs["labels"] = labels.gather(1, index.clamp(min=0)).masked_fill(index <= 0, IGNORED_LABEL)
        kwargs.update(
            inputs_embeds=grouped.inputs_embeds,
            attention_mask=grouped.attention_mask,
            position_ids=grouped.position_ids,
        )
        if any(grouped.sparse_prefix_lengths) or grouped.is_merged:
            kwargs["execution_plan"] = self.base_model.build_execution_plan(grouped, kwargs)
        return base_forward(self, **kwargs)

    # Trainer and `generate` decide what to pass by reading the signature.
    added = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in GROUP_ARGUMENTS]
    added.append(added[0].replace(name="prompt_length"))
    forward.__signature__ = signature.replace(parameters=[*named, *added, var_keyword])  # type: ignore[attr-defined]
    return forward
