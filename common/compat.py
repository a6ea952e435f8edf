"""Differences between transformers releases, and the private interfaces of transformers and `nn.Module` that we use.

Private torch kernels are in `cpu_kernels.py`. Overrides of transformers' protected methods stay with their classes.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, GenerationMixin, PreTrainedConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

# transformers renamed the cache's argument within the releases that we support.
_HAS_NEW_NAME = "cache" in inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
CACHE_ARGUMENT, _OTHER_NAME = ("cache", "past_key_values") if _HAS_NEW_NAME else ("past_key_values", "cache")
ROUTED_ATTENTION = "longreach_routed"


def accept_either_cache_name(kwargs: dict[str, Any]) -> None:
    if (cache := kwargs.pop(_OTHER_NAME, None)) is not None:
        kwargs[CACHE_ARGUMENT] = cache


def get_attention_implementation(config: PreTrainedConfig) -> str:
    return config._attn_implementation or "eager"


def assert_without_sync(condition: Tensor, message: str) -> None:
    torch._assert_async(condition, message)


def get_forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]


def has_global_forward_hooks() -> bool:
    return bool(nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks)


def is_forward_replaced(module: nn.Module) -> bool:
    """Return whether `module` is compiled or wrapped, as accelerate wraps a module to fetch its weights."""
    return "forward" in vars(module) or module._compiled_call_impl is not None


class _Proxy:
    """Reads every attribute that it lacks from `target`."""

    def __init__(self, target: Any) -> None:
        self.target = target

    def __getattr__(self, name: str) -> Any:
        if name == "target" or name.startswith("__"):  # `copy` and `pickle` probe an empty instance
            raise AttributeError(name)
        return getattr(self.target, name)


class _RoutedConfig(_Proxy):
    """An attention module's view of the model's config, which selects `_call_routed_attention`."""

    _attn_implementation = ROUTED_ATTENTION

    def __init__(self, target: PreTrainedConfig, eager_attention: Callable[..., Any]) -> None:
        super().__init__(target)
        self.eager_attention = eager_attention

    def call_attention(self, module: nn.Module, *args: Any, execution_plan: Any = None, **kwargs: Any) -> Any:
        if execution_plan is not None:
            return execution_plan.attend(module.layer_idx, *args[:3], kwargs["scaling"], kwargs.get("dropout", 0.0))
        name = get_attention_implementation(self.target)
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(name, self.eager_attention)
        if name in ("eager", "sdpa"):
            return attend(module, *args, **kwargs)
        unrouted_module = _Proxy(module)
        unrouted_module.config = self.target  # type: ignore[attr-defined]  # flash attention reads its version there
        return attend(unrouted_module, *args, **kwargs)


def _call_routed_attention(module: Any, *args: Any, **kwargs: Any) -> Any:
    """The registry is global, so this dispatches through the module, whose code may be another release's."""
    return module.config.call_attention(module, *args, **kwargs)


AttentionInterface.register(ROUTED_ATTENTION, _call_routed_attention)


def route_attention(module: Any) -> None:
    """Make an attention module call `execution_plan.attend` when `forward` gets that argument.

    Without the argument it calls the configured attention implementation.
    """
    module.config = _RoutedConfig(module.config, sys.modules[type(module).__module__].eager_attention_forward)
