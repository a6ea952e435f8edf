"""Muon (Jordan et al., 2024) for the hidden matrices, and AdamW for the rest, as the one optimiser that Trainer takes.

torch's own Muon computes in bfloat16, which most CPUs emulate many times slower than float32.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

MOMENTUM = 0.95
NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
ITERATIONS = 5
UPDATE_SIZE = 0.2  # about that of AdamW, so that both take one learning rate (Liu et al., 2025)
STACK_WEIGHTS = 2**24  # small matrices go together, since a GPU takes longer to start a small product than to do it


def orthogonalise(matrices: Tensor) -> Tensor:
    """For each of a stack, the same singular vectors, with singular values near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    linear, cubic, quintic = NEWTON_SCHULZ
    matrices = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-7)
    for _ in range(ITERATIONS):
        gram = matrices @ matrices.mT
        matrices = matrices.baddbmm(gram.baddbmm(gram, gram, beta=cubic, alpha=quintic), matrices, beta=linear)
    return matrices


class Muon(torch.optim.AdamW):
    def __init__(self, groups: Any, network: nn.Module, **options: Any) -> None:
        super().__init__(groups, fused=True, **options)
        self.matrices = {module.weight for module in network.modules() if isinstance(module, nn.Linear)}

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for matrix in group["params"]:
                if matrix in self.matrices and matrix.grad is not None:
                    by_shape[matrix.shape].append(matrix)
            for shape, alike in by_shape.items():
                count = max(STACK_WEIGHTS // shape.numel(), 1)
                for start in range(0, len(alike), count):
                    self._update(alike[start : start + count], group["lr"], group["weight_decay"])
        super().step()

    def _update(self, matrices: list[Any], rate: float, decay: float) -> None:
        directions = []
        for matrix in matrices:
            # AdamW expects a step in every state that it loads.
            state = self.state[matrix] or {"step": torch.zeros(()), "momentum": torch.zeros_like(matrix)}
            self.state[matrix] = state
            directions.append(matrix.grad.lerp(state["momentum"].lerp_(matrix.grad, 1 - MOMENTUM), MOMENTUM))
            matrix.grad = None  # so that AdamW passes it by
        for matrix, update in zip(matrices, orthogonalise(torch.stack(directions)), strict=True):
            matrix.mul_(1 - rate * decay).sub_(update, alpha=rate * UPDATE_SIZE * max(matrix.shape) ** 0.5)
