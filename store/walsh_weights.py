"""Adapts a Walsh model's weights to its distance channels."""

from typing import cast

import torch

from longreach.modeling_walsh import WalshForCausalLM, WalshLayer, compute_distance_channels


def migrate_guarded_model(model: WalshForCausalLM) -> None:
    """Remove the very large weights with which a model of format 2 computed its distance channels."""
    zero_overwritten_rows(model)
    for layer in model.model.layers:
        _balance_amplifier_neurons(cast(WalshLayer, layer), model.config.num_distance_channels)
    model.config.guards_position_code = False


@torch.no_grad()
def zero_overwritten_rows(model: WalshForCausalLM) -> None:
    """Zero the rows of `q_proj` and `k_proj` whose outputs the distance channels overwrite.

    They get no gradient and do not affect the logits, but they would set the scale of per-tensor quantization.
    """
    layer_channels = compute_distance_channels(torch.zeros(1, 1, dtype=torch.long), model.config, model.dtype)
    for layer, channels in zip(cast(list[WalshLayer], model.model.layers), layer_channels, strict=True):
        if channels is not None:
            for parameter in (*layer.self_attn.q_proj.parameters(), *layer.self_attn.k_proj.parameters()):
                parameter[channels.mask.flatten()] = 0


@torch.no_grad()
def _balance_amplifier_neurons(layer: WalshLayer, pair_count: int) -> None:
    """Give the MLP neurons that amplify the positional encoding similar magnitudes in `up_proj` and `down_proj`.

    Their `down_proj` columns would otherwise set the scale of per-tensor quantization. Each pair computes
    GELU(x) - GELU(-x) = x, so a factor can move between the two matrices. A power of two adds no rounding error.
    """
    up, down = layer.up_proj.weight[: 2 * pair_count], layer.down_proj.weight.T[: 2 * pair_count]
    is_paired = all(torch.equal(weights[:pair_count], -weights[pair_count:]) for weights in (up, down))
    # The last layer has no pairs, and fine-tuning by another trainer breaks them.
    if is_paired and down.any() and not layer.up_proj.bias[: 2 * pair_count].any():
        factor = 2 ** (down.abs().max().float() / up.abs().max()).sqrt().log2().round()
        up *= factor
        down /= factor
