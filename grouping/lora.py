"""A LoRA that acts only on the merged sequences of a batch, and the merged states that replace a layer's output.

The backbone's weights never change, so every other prompt gets exactly the base model's result. Hooks are registered
once, and act only when `forward` gets an `execution_plan` with a `lora_mask`.
"""

import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ..common.compat import get_forward_hooks
from .projection import Projection

LORA_SCALE = 4

# A linear layer gets no keyword arguments, so its decoder layer's attention module stores the mask here.
_layer_context = threading.local()
_registration_lock = threading.Lock()


class LoraLayer(nn.Module):
    def __init__(self, path: str, layer: nn.Linear, rank: int) -> None:
        super().__init__()
        self.path = path  # of the adapted layer, within the backbone's layers
        self.down = Projection(layer.in_features, rank)
        self.up = Projection(rank, layer.out_features, zero_init=True)

    def forward(self, hidden_states: Tensor, lora_mask: Tensor) -> Tensor:
        """`lora_mask` [B, 1, 1] marks the merged sequences."""
        low_rank_states = nn.functional.linear(hidden_states, self.down.weight.to(hidden_states))
        low_rank_states = LORA_SCALE * low_rank_states * lora_mask.to(hidden_states.device)
        return nn.functional.linear(low_rank_states, self.up.weight.to(hidden_states))

    def add_to_output(self, layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        lora_mask = getattr(_layer_context, "lora_mask", None)
        return output if lora_mask is None else output + self(inputs[0], lora_mask).to(output)


def build_lora(layers: nn.ModuleList, depth: int, rank: int) -> nn.ModuleDict:
    """Adapt every linear layer of the decoder layers from index `depth` on."""
    return nn.ModuleDict(
        {
            path.replace(".", "_"): LoraLayer(path, module, rank)
            for path, module in layers.named_modules()
            if isinstance(module, nn.Linear) and int(path.partition(".")[0]) >= depth
        }
    )


def _store_lora_mask(attention: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    """On the attention module, because activation checkpointing skips a decoder layer's own hooks."""
    plan = kwargs.get("execution_plan")
    _layer_context.lora_mask = None if plan is None else plan.lora_mask


def _insert_merged_states(layer: nn.Module, args: Any, kwargs: dict[str, Any], output: Tensor) -> Tensor:
    plan = kwargs.get("execution_plan")
    return output if plan is None else plan.insert_merged_states(output)


def is_lora_hook(hook: Callable[..., Any]) -> bool:
    return getattr(hook, "__module__", None) == __name__


def register_lora_hooks(lora: Any, layers: Any, depth: int) -> None:
    """Register the hooks that are missing. A quantizer replaces linear layers after the model is constructed."""

    def has_hook(*modules: nn.Module) -> bool:
        return any(is_lora_hook(hook) for module in modules for hook in get_forward_hooks(module))

    with _registration_lock:
        if depth and not has_hook(layers[depth - 1]):
            layers[depth - 1].register_forward_hook(_insert_merged_states, with_kwargs=True)
        for layer in layers[depth:]:
            if not has_hook(layer.self_attn):
                layer.self_attn.register_forward_pre_hook(_store_lora_mask, with_kwargs=True)
        for lora_layer in lora.values():
            linear = layers.get_submodule(lora_layer.path)
            if not has_hook(*linear.modules()):  # PEFT may since have wrapped a layer that has the hook
                linear.register_forward_hook(lora_layer.add_to_output)
