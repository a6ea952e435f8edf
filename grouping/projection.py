"""The linear layer of the modules that grouping adds to a backbone."""

import torch
from torch import Tensor, nn


class Projection(nn.Module):
    """Not an `nn.Linear`, because a quantizer would expect its weights to be quantized in the base checkpoint."""

    def __init__(self, in_features: int, out_features: int, zero_init: bool = False) -> None:
        super().__init__()
        self.weight, self.zero_init = nn.Parameter(torch.empty(out_features, in_features)), zero_init

    def forward(self, hidden_states: Tensor) -> Tensor:
        return nn.functional.linear(hidden_states, self.weight)
