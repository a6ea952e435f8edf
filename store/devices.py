"""Chooses where a model runs, and in which dtype."""

import torch

from longreach.common.errors import InputError


def pick_device(name: str | None) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name is None:
        return accelerator or torch.device("cpu")
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise InputError(f"{name!r} is not a device: try cpu, cuda or mps") from error
    is_accelerator = accelerator is not None and device.type == accelerator.type
    if device.type != "cpu" and not (is_accelerator and (device.index or 0) < torch.accelerator.device_count()):
        raise InputError(f"device {name} is not available")
    return device


def fast_dtype(device: torch.device) -> torch.dtype:
    """Most CPUs emulate half precision, many times slower than float32."""
    if device.type == "cpu":
        return torch.float32
    has_bfloat16 = device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bfloat16 else torch.float16
