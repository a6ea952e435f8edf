"""Decides whether a model can run fused operations in place of its modules, and which implementation."""

import functools
import os
import shutil
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from .compat import (
    get_attention_implementation,
    get_forward_hooks,
    has_global_forward_hooks,
    is_forward_replaced,
)
from .cpu_kernels import is_dense_tensor
from .fused_ops import FusedOps


def uses_fused_ops(model: Any) -> bool:
    """The GPU kernels are opt-in, because they have run only under Triton's interpreter."""
    return model.device.type == "cpu" or bool(model.config.use_gpu_kernels)


def select_ops(model: Any) -> FusedOps:
    """Return the Triton operations if they support `model`, and otherwise torch's."""
    head_dim = model.base_model.layers[0].self_attn.head_dim
    is_supported = model.dtype in (torch.bfloat16, torch.float16) and head_dim in (16, 32, 64, 128, 256)
    # Triton launches on the current device.
    is_current_gpu = model.device.type == "cuda" and model.device.index == torch.cuda.current_device()
    if is_supported and is_current_gpu and uses_fused_ops(model) and _can_run_triton(model.device):
        from .triton_ops import TritonOps

        return TritonOps()
    return FusedOps()


@functools.cache
def _can_run_triton(device: torch.device) -> bool:
    has_compiler = any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang")))  # Triton builds its launcher in C
    is_ampere_or_newer = torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 0)
    return has_compiler and is_ampere_or_newer and find_spec("triton") is not None


def mark_original_modules(model: nn.Module) -> None:
    """Call this at construction, so that `can_bypass_modules` can detect a module that is replaced later."""
    for module in model.modules():
        vars(module)["original_class"] = type(module)


def can_bypass_modules(model: Any, modules: list[nn.Module], is_own_hook: Callable[[Any], bool] | None = None) -> bool:
    """Return whether reading the weights of `modules` is equivalent to calling them.

    It is not after a hook, an adapter, a quantizer, a device map or a custom attention function has changed them.
    """
    attention, (device, dtype) = get_attention_implementation(model.config), (model.device, model.dtype)
    is_builtin_attention = attention in ("eager", "sdpa") or attention.startswith("flash_attention")
    if (
        not uses_fused_ops(model)
        or model.training
        or torch.is_autocast_enabled(device.type)
        or has_global_forward_hooks()
    ):
        return False
    for module in (module for parent in modules for module in parent.modules()):
        # transformers leaves its hooks for `output_hidden_states` installed.
        hooks = [hook for hook in get_forward_hooks(module) if not _is_from_transformers(hook)]
        is_original = type(module) in (nn.Linear, nn.Embedding) or vars(module).get("original_class") is type(module)
        if is_forward_replaced(module) or not is_original:
            return False
        if hooks and not (is_own_hook and all(map(is_own_hook, hooks))):
            return False
        for weight in module.parameters(recurse=False):
            if not is_dense_tensor(weight) or weight.device != device or weight.dtype != dtype:
                return False
    return is_builtin_attention


def _is_from_transformers(hook: Any) -> bool:
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"
