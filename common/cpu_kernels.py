"""Selects the fastest CPU kernel for a linear layer or an attention call.

Full precision: on AMD processors MKL multiplies many rows at as little as half of oneDNN's speed, and few rows on one
thread. So many rows go to oneDNN, and few rows to a batched matmul over blocks of the weight.

int8: packed copies of the weights are cached. No module is replaced, so hooks, adapters and quantizers still find their
`nn.Linear`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

# Older torch releases have no `get_capabilities`.
_CAPABILITIES: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
_HAS_ONEDNN = torch.backends.mkldnn.is_available()
IS_MKL_ON_AMD = _HAS_ONEDNN and torch.backends.mkl.is_available() and "AMD" in str(_CAPABILITIES.get("cpu_name"))
HAS_BFLOAT16 = _HAS_ONEDNN and bool(_CAPABILITIES.get("avx512_bf16") or _CAPABILITIES.get("amx_bf16"))
HAS_VNNI = bool(_CAPABILITIES.get("avx512_vnni") or _CAPABILITIES.get("avx_vnni"))
HAS_INT8 = _HAS_ONEDNN and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")

MAX_BLOCKED_ROWS = 16
# Below these sizes, the extra calls cost more than they save.
MIN_WEIGHT_COUNT, MIN_HIDDEN_SIZE = 100_000, 256
MIN_INT8_FEATURES = 128  # so that a LoRA's factors stay in full precision
HADAMARD_SIZE = 32  # channels that are rotated together before quantization

WeightAndBias = tuple[Tensor, Tensor | None]


def is_dense_tensor(weight: Any) -> bool:
    """Return whether `weight` is an ordinary float tensor: not quantized, sharded or offloaded."""
    is_dense = type(weight) in (nn.Parameter, Tensor) and not weight.is_meta and weight.is_contiguous()
    return is_dense and weight.dtype in (torch.float32, torch.bfloat16, torch.float16)


def _onednn_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(rows, weight)
        return _onednn_linear(rows, weight, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = context.saved_tensors
        needs_rows, needs_weight, needs_bias = context.needs_input_grad
        gradient = gradient.contiguous()
        return (
            _onednn_linear(gradient, weight.T) if needs_rows else None,
            _onednn_linear(gradient.T, rows.T) if needs_weight else None,
            gradient.sum(0) if needs_bias else None,
        )


def _split_into_blocks(weight: Tensor) -> Tensor:
    """View `weight` as [blocks, in_features, outputs per block], with about one block per thread."""
    block_count = math.gcd(len(weight), 1 << (torch.get_num_threads() - 1).bit_length())
    return weight.view(block_count, -1, weight.shape[1]).mT


def _blocked_linear(input: Tensor, blocks: Tensor, bias: Tensor | None) -> Tensor:
    *leading_shape, in_features = input.shape
    rows = input if len(leading_shape) == 2 and leading_shape[0] == 1 else input.reshape(-1, in_features)
    outputs = rows.expand(blocks.shape[0], -1, -1).bmm(blocks)
    output = (outputs if outputs.shape[1] == 1 else outputs.transpose(0, 1).contiguous()).view(*leading_shape, -1)
    return output if bias is None else output + bias


def _select_full_precision_kernel(
    weight: Tensor, bias: Tensor | None, has_few_rows: bool
) -> Callable[[Tensor], Tensor]:
    is_float32 = weight.is_cpu and weight.dtype == torch.float32 and is_dense_tensor(weight)
    if IS_MKL_ON_AMD and is_float32 and weight.numel() >= MIN_WEIGHT_COUNT:
        if not has_few_rows:
            return lambda input: _OneDnnLinear.apply(input.flatten(0, -2), weight, bias).view(*input.shape[:-1], -1)
        if torch.get_num_threads() > 1:
            return functools.partial(_blocked_linear, blocks=_split_into_blocks(weight), bias=bias)
    return lambda input: nn.functional.linear(input, weight, bias)  # torchao's tensors need positional arguments


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`nn.functional.linear`, up to float32 rounding."""
    if not input.numel():
        return nn.functional.linear(input, weight, bias)
    return _select_full_precision_kernel(weight, bias, input.numel() <= MAX_BLOCKED_ROWS * input.shape[-1])(input)


@functools.cache
def _build_hadamard_matrix() -> Tensor:
    pair = torch.tensor([[1.0, 1.0], [1.0, -1.0]], dtype=torch.float32, device="cpu")
    return functools.reduce(torch.kron, [pair] * (HADAMARD_SIZE.bit_length() - 1)) / HADAMARD_SIZE**0.5


def _rotate_and_scale(rows: Tensor, max_value: int) -> tuple[Tensor, Tensor]:
    """Return the rotated rows, and one quantization scale per row, so that no token's result depends on another's.

    A few outlier channels would dominate the scale. Rotating the inputs and the weights by one orthonormal matrix
    spreads them, and leaves the matmul unchanged (Ashkboos et al., 2024).
    """
    rotated = (rows.float().reshape(-1, HADAMARD_SIZE) @ _build_hadamard_matrix()).view(rows.shape)
    max_magnitudes = torch.maximum(rotated.amax(-1, keepdim=True), rotated.amin(-1, keepdim=True).neg_())
    return rotated, max_magnitudes.clamp_(min=1e-20).div_(max_value)


class _Int8Linear:
    """int8 weights and activations, for many rows."""

    @staticmethod
    def supports(out_features: int, in_features: int) -> bool:
        return HAS_INT8 and in_features % HADAMARD_SIZE == 0 and min(out_features, in_features) >= MIN_INT8_FEATURES

    def __init__(self, weight: Tensor) -> None:
        # Without VNNI, pairs of products are summed in int16, which 8-bit weights could saturate.
        rotated, scales = _rotate_and_scale(weight, 127 if HAS_VNNI else 63)
        self.packed_weight = torch.ops.onednn.qlinear_prepack(rotated.div_(scales).round_().to(torch.int8), None)
        self.scales, self.zero_points = scales.flatten(), scales.new_zeros(len(weight), dtype=torch.long)

    def __call__(self, rows: Tensor) -> Tensor:
        rotated, row_scales = _rotate_and_scale(rows, 127)
        # Unsigned, because oneDNN is far slower on signed inputs. The cast truncates, so 0.5 is added.
        quantized = rotated.div_(row_scales).add_(128.5).to(torch.uint8)
        weight = self.packed_weight, self.scales, self.zero_points
        output = torch.ops.onednn.qlinear_pointwise(
            quantized, 1.0, 128, *weight, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return output.mul_(row_scales)


class _Int8WeightLinear:
    """int8 weights and bfloat16 activations, for few rows, where reading the weights takes the time."""

    @staticmethod
    def supports(out_features: int, in_features: int) -> bool:
        return in_features % 16 == out_features % 4 == 0

    def __init__(self, weight: Tensor) -> None:
        self.scales = (weight.abs().amax(1).float().clamp(min=1e-20) / 126).bfloat16()  # 127 could round past the range
        self.packed_weight = (weight.float() / self.scales[:, None]).round_().to(torch.int8)

    def __call__(self, rows: Tensor) -> Tensor:
        return torch._weight_int8pack_mm(rows.bfloat16().contiguous(), self.packed_weight, self.scales)


class Precision(IntEnum):
    FULL = auto()
    INT8 = auto()
    INT8_WEIGHTS = auto()


_INT8_KERNELS: dict[Precision, Any] = {Precision.INT8: _Int8Linear, Precision.INT8_WEIGHTS: _Int8WeightLinear}
# {first weight: {(precision, number of fused weights): (checksum, kernel)}}
_packed_weights = WeakIdKeyDictionary()


def _load_packed_kernel(precision: Precision, weights: list[Tensor]) -> Callable[[Tensor], Tensor] | None:
    """Return a kernel for the concatenated `weights`, from the cache if their values have not changed."""
    kernel_class = _INT8_KERNELS[precision]
    if not all(weight.is_cpu and is_dense_tensor(weight) for weight in weights):
        return None
    if not kernel_class.supports(sum(map(len, weights)), weights[0].shape[1]):
        return None
    # A write through `.data`, as in PEFT's merge, does not change a tensor's version counter.
    probe = torch.arange(1, weights[0].shape[1] + 1, device="cpu").sin().to(weights[0].dtype)
    checksum = torch.cat([linear(probe, weight) for weight in weights])
    entries, key = _packed_weights.setdefault(weights[0], {}), (precision, len(weights))
    if key not in entries or not torch.equal(entries[key][0], checksum):
        entries[key] = checksum, kernel_class(torch.cat(weights) if len(weights) > 1 else weights[0])
    return entries[key][1]


@dataclass(frozen=True)
class LinearSelector:
    """Applies linear layers that share an input. It checks each packed weight once, so use it for one call only.

    Args:
        precision: the requested precision. A layer that no int8 kernel supports runs in full precision.
        row_indices: the flattened input rows for int8, and those for full precision. Other rows get zeros.
    """

    precision: Precision = Precision.FULL
    row_indices: tuple[Tensor, Tensor] | None = None
    _kernels: dict[Any, Any] = field(default_factory=dict)

    def __call__(self, input: Tensor, layers: Sequence[WeightAndBias]) -> Sequence[Tensor]:
        if type(layers[0][0]) is not nn.Parameter:  # a temporary tensor's `id` may be reused
            return [linear(input, weight, bias) for weight, bias in layers]
        has_few_rows = self.precision is Precision.FULL and input.numel() <= MAX_BLOCKED_ROWS * input.shape[-1]
        key = id(layers[0][0]), len(layers), self.precision, has_few_rows
        if (kernel := self._kernels.get(key)) is None:
            kernel = self._kernels[key] = self._select_kernel(layers, has_few_rows)
        return kernel(input, self.row_indices)

    def _select_kernel(self, layers: Sequence[WeightAndBias], has_few_rows: bool) -> Callable[..., Sequence[Tensor]]:
        weights, sizes = [weight for weight, _ in layers], [len(weight) for weight, _ in layers]
        if self.precision is Precision.FULL:
            kernels = [_select_full_precision_kernel(weight, bias, has_few_rows) for weight, bias in layers]
            return lambda input, _: [kernel(input) for kernel in kernels]
        if (int8_kernel := _load_packed_kernel(self.precision, weights)) is None:
            return lambda input, _: [linear(input, weight, bias) for weight, bias in layers]

        def apply_int8(input: Tensor, row_indices: tuple[Tensor, Tensor] | None) -> Sequence[Tensor]:
            rows = input.flatten(0, -2)
            if row_indices is None:
                output = int8_kernel(rows).to(input.dtype)
            else:
                output, (int8_indices, full_indices) = rows.new_zeros(len(rows), sum(sizes)), row_indices
                if len(int8_indices):
                    output.index_copy_(0, int8_indices, int8_kernel(rows.index_select(0, int8_indices)).to(input.dtype))
                full_rows = rows.index_select(0, full_indices)
                for weight, part in zip(weights, output.split_with_sizes(sizes, 1), strict=True):
                    part.index_copy_(0, full_indices, linear(full_rows, weight))
            output = output.view(*input.shape[:-1], -1)
            outputs = output.split_with_sizes(sizes, -1) if len(sizes) > 1 else [output]
            return [part if bias is None else part + bias for part, (_, bias) in zip(outputs, layers, strict=True)]

        return apply_int8


class LinearKernelMode(TorchFunctionMode):
    """Routes this thread's `nn.functional.linear` calls to `selector`.

    Only inputs [B, T, D] get its precision: a mixture of experts reorders the rows of its flattened input.
    """

    def __init__(self, selector: LinearSelector | None = None) -> None:
        super().__init__()
        self.selector = selector

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.linear and not torch.compiler.is_compiling():
            func = self._apply_linear
        return func(*args, **kwargs or {})

    def _apply_linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if self.selector is None or input.ndim != 3:
            return linear(input, weight, bias)
        return self.selector(input, [(weight, bias)])[0]


def suspend_kernel_mode() -> AbstractContextManager[Any]:
    """For code that calls a selector directly, where the mode would only slow every other operation."""
    return torch._C.DisableTorchFunction()


def with_cpu_kernels(method: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a method of a module that has a `config`, so that it runs under `LinearKernelMode` where that is faster.

    The method gains the keyword argument `linear_selector`.
    """

    @functools.wraps(method)
    def wrapper(self: Any, *args: Any, linear_selector: LinearSelector | None = None, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not (linear_selector or _should_use_mode(self)):
            return method(self, *args, **kwargs)
        with LinearKernelMode(linear_selector):
            return method(self, *args, **kwargs)

    return wrapper


def _should_use_mode(model: Any) -> bool:
    if not IS_MKL_ON_AMD or model.config.hidden_size < MIN_HIDDEN_SIZE or torch.is_autocast_enabled("cpu"):
        return False
    # Checkpointing recomputes a layer outside the mode, and must find the same saved tensors.
    flag = "is_activation_checkpointing"  # later transformers releases warn about the older name
    if model.training and getattr(model, flag if hasattr(type(model), flag) else "is_gradient_checkpointing", False):
        return False
    weight = next(model.parameters(), None)
    return weight is not None and weight.is_cpu and is_dense_tensor(weight) and weight.dtype == torch.float32


def compute_bfloat16_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Attention on [N, heads, rows, E] with `mask` [N, 1, rows, keys]. sdpa is no faster in bfloat16."""
    output = query.new_empty(query.shape, dtype=torch.bfloat16)
    query, key, value, mask = (tensor.bfloat16() for tensor in (query, key, value, mask))
    for index in range(len(query)):  # keeps the scores in the processor's cache
        scores = torch.baddbmm(mask[index], query[index], key[index].mT, alpha=scale)
        torch.bmm(torch.softmax(scores, -1, out=scores), value[index], out=output[index])
    return output
