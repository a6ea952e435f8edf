"""A small sentence encoder with BERT's layout, which tells how near each unit of a text is to the request in meaning.

It holds only buffers, its tokenizer among them. So it is saved and pushed with the model, and no trainer, adapter or
quantiser takes it for a part of the backbone.

S sentences, L tokens, W width, H heads.
"""

from functools import cached_property
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from ...common.cpu_kernels import HAS_BFLOAT16, linear

MAX_TOKENS = 128
# Sentences are encoded in blocks, so that a vector depends on no text outside its block, even by rounding.
BLOCK_SENTENCES, CPU_BATCH_SIZE = 256, 32  # small batches have less padding

# The vectors [S, W] of each block of sentences. A cache carries them on to the next request.
KnownVectors = dict[tuple[str, ...], Tensor]


class _Part(nn.Module):
    """The weight and bias of a product, or of a norm."""

    weight: Tensor
    bias: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.empty(shape))
        self.register_buffer("bias", torch.empty(shape[0]))

    def product(self, states: Tensor) -> Tensor:
        return linear(states, self.weight.to(states), self.bias.to(states))

    def norm(self, states: Tensor, epsilon: float) -> Tensor:
        return nn.functional.layer_norm(
            states, self.weight.shape, self.weight.to(states), self.bias.to(states), epsilon
        )


class SentenceEncoder(nn.Module):
    tokenizer_json: Tensor
    words: Tensor  # bfloat16, held as integers so that loading the model in float32 does not double this large table
    positions: Tensor

    def __init__(self, fields: dict[str, Any]) -> None:
        super().__init__()
        self.heads, self.epsilon, self.pools_by_mean = fields["heads"], fields["epsilon"], fields["pools_by_mean"]
        width, inner = fields["width"], fields["inner_width"]
        self.register_buffer("tokenizer_json", torch.empty(fields["tokenizer_bytes"], dtype=torch.uint8))
        self.register_buffer("words", torch.empty(fields["vocabulary"], width, dtype=torch.int16))
        self.register_buffer("positions", torch.empty(MAX_TOKENS, width))
        self.first_norm = _Part(width)
        shapes = {"attend": (3 * width, width), "mix": (width, width), "mix_norm": (width,)}
        shapes |= {"expand": (inner, width), "contract": (width, inner), "contract_norm": (width,)}
        self.blocks: Any = nn.ModuleList(
            nn.ModuleDict({name: _Part(*shape) for name, shape in shapes.items()}) for _ in range(fields["layers"])
        )

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer.from_str(self.tokenizer_json.cpu().numpy().tobytes().decode())
        tokenizer.no_padding()
        tokenizer.enable_truncation(MAX_TOKENS)
        return tokenizer

    @torch.no_grad()
    def forward(self, request: str, sentences: list[str], known: KnownVectors) -> Tensor:
        """[S]: each sentence's cosine to the request. New vectors are added to `known`."""
        vectors = []
        for start in range(0, len(sentences), BLOCK_SENTENCES):
            if (block := tuple(sentences[start : start + BLOCK_SENTENCES])) not in known:
                known[block] = self.embed(list(block))
            vectors.append(known[block])
        return torch.cat(vectors) @ self.embed([request])[0]

    def embed(self, sentences: list[str]) -> Tensor:
        """[S, W], each of length 1."""
        rows = [encoding.ids for encoding in self.tokenizer.encode_batch_fast([text.strip() for text in sentences])]
        order = sorted(range(len(rows)), key=lambda number: len(rows[number]))
        vectors = self.positions.new_empty(len(rows), self.words.shape[1], dtype=torch.float32)
        batch_size = CPU_BATCH_SIZE if self.words.is_cpu else BLOCK_SENTENCES
        for start in range(0, len(rows), batch_size):
            numbers = order[start : start + batch_size]
            width = len(rows[numbers[-1]])
            padded = [rows[number] + [-1] * (width - len(rows[number])) for number in numbers]
            vectors[numbers] = self._read(torch.tensor(padded, device=self.words.device)).float()
        return nn.functional.normalize(vectors)

    def _read(self, ids: Tensor) -> Tensor:
        """[S, L], padded with -1 -> [S, W]"""
        is_real, dtype = ids >= 0, torch.bfloat16 if ids.is_cpu and HAS_BFLOAT16 else torch.float32
        states = self.words[ids].view(torch.bfloat16).float() + self.positions[: ids.shape[1]]
        states = self.first_norm.norm(states, self.epsilon).to(dtype)
        for block in self.blocks:
            query, key, value = block.attend.product(states).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
            if block is self.blocks[-1] and not self.pools_by_mean:  # only the first token's state is read
                query, states = query[:, :, :1], states[:, :1]
            mixed = nn.functional.scaled_dot_product_attention(query, key, value, is_real[:, None, None])
            states = block.mix_norm.norm(states + block.mix.product(mixed.transpose(1, 2).flatten(2)), self.epsilon)
            update = block.contract.product(nn.functional.gelu(block.expand.product(states)))
            states = block.contract_norm.norm(states + update, self.epsilon)
        return (states.float() * is_real[..., None]).sum(1) if self.pools_by_mean else states[:, 0]
