"""The transformer that the predictors and the small codec's decoder are all built of.

B rows, T new positions, S positions in all, W width, H heads.
"""

from typing import cast

import torch
from torch import Tensor, nn

KeysValues = Tensor  # [2, B, H, S, W / H]


class ZeroStartLinear(nn.Linear):
    """Marks the layers that `_init_weights` zeroes, since a constructor's values do not survive loading."""


class Layer(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float, is_modulated: bool) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.query, self.key_value = nn.Linear(width, width, bias=False), nn.Linear(width, 2 * width, bias=False)
        self.output = ZeroStartLinear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), ZeroStartLinear(4 * width, width, bias=False)
        self.modulation = ZeroStartLinear(width, 4 * width) if is_modulated else None

    def remember(self, states: Tensor) -> KeysValues:
        return self.key_value(states).unflatten(-1, (2, self.heads, -1)).permute(2, 0, 3, 1, 4)

    def forward(
        self, hidden: Tensor, bias: Tensor | None, past: KeysValues | None, condition: Tensor | None
    ) -> tuple[Tensor, KeysValues]:
        before_attention, before_mlp = self.modulation(condition).chunk(2, -1) if self.modulation else (None, None)
        states = normalise(hidden, before_attention)
        present = self.remember(states) if past is None else torch.cat([past, self.remember(states)], 3)
        query = self.query(states).unflatten(-1, (self.heads, -1)).transpose(1, 2)
        is_causal = bias is None and past is None
        mixed = nn.functional.scaled_dot_product_attention(query, present[0], present[1], bias, is_causal=is_causal)
        hidden = hidden + self._drop(self.output(mixed.transpose(1, 2).flatten(2)))
        return hidden + self._drop(self.down(self.up(normalise(hidden, before_mlp)).relu().square())), present

    def _drop(self, update: Tensor) -> Tensor:
        return nn.functional.dropout(update, self.dropout) if self.training else update


def normalise(hidden: Tensor, modulation: Tensor | None = None) -> Tensor:
    """With a modulation this is AdaLN (Peebles and Xie, 2023)."""
    states = nn.functional.layer_norm(hidden, hidden.shape[-1:])
    if modulation is None:
        return states
    scale, shift = modulation.chunk(2, -1)
    return states * (1 + scale) + shift


class Stack(nn.ModuleList):
    def __init__(self, width: int, layers: int, heads: int, dropout: float = 0.0, is_modulated: bool = False) -> None:
        super().__init__(Layer(width, heads, dropout, is_modulated) for _ in range(layers))

    def remember(self, states: Tensor) -> list[KeysValues]:
        """Another stack's states as a past, which makes attention to them cross-attention."""
        return [cast(Layer, layer).remember(states) for layer in self]

    def forward(
        self,
        hidden: Tensor,
        bias: Tensor | None = None,
        past: list[KeysValues] | None = None,
        condition: Tensor | None = None,
    ) -> tuple[Tensor, list[KeysValues]]:
        """Leaves `past` as it is. Without a `bias` [B, H, T, S] it is causal, and after a past T must be 1."""
        present = []
        for number, layer in enumerate(self):
            hidden, keys_values = layer(hidden, bias, past[number] if past else None, condition)
            present.append(keys_values)
        return normalise(hidden), present
