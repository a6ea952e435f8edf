"""What a sentence codec must do, our own small one, and SONAR.

N sentences, L tokens, D concept width, V vocabulary.
"""

import os
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear, normalize
from transformers import (
    AutoTokenizer,
    ByT5Tokenizer,
    M2M100ForConditionalGeneration,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.modeling_outputs import BaseModelOutput
from transformers.models.m2m_100.modeling_m2m_100 import M2M100Encoder

from ..common.errors import InputError
from ..configuration_lcm import LCMConfig
from .layers import KeysValues, Stack, ZeroStartLinear

PADDING = -100  # which `cross_entropy` ignores
MEANING_SHARE = 0.6  # of a vector's squared length, which is 1
# How far an untrained decoder trusts each part, in nats for a match of 1.
WORDING_TRUST, MEANING_TRUST = 20.0, 10.0
CLEAN_TRUST = 4.0  # a blend of sentences is shorter than a sentence, and its wording is trusted up to e^4 times less
CPU_LOSS_CHUNK = 32  # sentences of like length, so that little is padding
ACCELERATOR_LOSS_CHUNK = 1024


class Codec(nn.Module, ABC):
    tokenizer: PreTrainedTokenizerBase
    batch_size: int  # sentences
    max_tokens: int

    @abstractmethod
    def tokenize(self, sentences: list[str]) -> list[list[int]]: ...

    @abstractmethod
    def encode(self, ids: list[list[int]]) -> Tensor: ...

    @abstractmethod
    def decode(self, concepts: Tensor, temperature: float) -> list[str]: ...

    @abstractmethod
    def token_loss(self, concepts: Tensor, ids: list[list[int]]) -> Tensor:
        """Nats per token of the sentences, given vectors that need not be theirs."""

    def load_tokenizer(self, source: str | os.PathLike, **options: Any) -> None:
        """From the model's folder, if that is where this codec keeps it."""

    def save_tokenizer(self, folder: str | os.PathLike) -> None:
        """Likewise."""


def pad(ids: list[list[int]], value: int, device: torch.device) -> Tensor:
    width = max(map(len, ids))
    return torch.from_numpy(np.array([row + [value] * (width - len(row)) for row in ids], np.int64)).to(device)


class Clues(NamedTuple):
    """What the decoder takes from vectors."""

    slots: Tensor  # [N, slots, slot size]
    inputs: Tensor  # [N, slots, width]
    token_bias: Tensor  # [N, V]
    clarity: Tensor  # [N]: the squared length, which is 1 for a real sentence


class SmallCodec(Codec):
    """Its vector has two parts: the wording and the meaning.

    The wording gives each token a short code in a slot of its own, so a clean vector decodes exactly. The meaning is
    the sum of the tokens' learned vectors. The decoder is a language model that weighs both parts against its own
    expectation, so a vague vector still gives a sentence.
    """

    batch_size = 512
    rotation: Tensor  # mixes the slots, so that a short sentence uses every dimension

    def __init__(self, config: LCMConfig) -> None:
        super().__init__()
        self.tokenizer, self.max_tokens = ByT5Tokenizer(extra_ids=0), config.codec_slots  # bytes, until it is trained
        width, wording_size = config.codec_hidden_size, config.codec_slots * config.codec_slot_size
        if wording_size >= config.concept_size:
            raise InputError(f"concept_size {config.concept_size} must exceed codec_slots times codec_slot_size")
        self.part_sizes = [wording_size, config.concept_size - wording_size]
        self.codes = nn.Embedding(config.vocab_size, config.codec_slot_size)
        self.meanings = nn.Embedding(config.vocab_size, self.part_sizes[1])
        self.register_buffer("rotation", torch.empty(config.codec_slots, config.codec_slots))

        self.embed_tokens = nn.Embedding(config.vocab_size, width)
        self.embed_positions = nn.Embedding(config.codec_slots, width)
        self.read_slot = nn.Linear(config.codec_slot_size, width, bias=False)
        self.read_meaning = nn.Linear(self.part_sizes[1] + 1, width, bias=False)
        self.layers = Stack(width, config.codec_layers, config.codec_heads)
        self.trust = ZeroStartLinear(width, 1)

    def load_tokenizer(self, source: str | os.PathLike, **options: Any) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False, **options)

    def save_tokenizer(self, folder: str | os.PathLike) -> None:
        self.tokenizer.save_pretrained(folder)

    def tokenize(self, sentences: list[str]) -> list[list[int]]:
        plain = {"add_special_tokens": False, "split_special_tokens": True, "return_attention_mask": False}
        end = [self.tokenizer.eos_token_id]
        return [ids + end for ids in self.tokenizer(sentences, **plain, verbose=False).input_ids]

    def encode(self, ids: list[list[int]]) -> Tensor:
        padded = pad(ids, PADDING, self.rotation.device)
        is_real, tokens = (padded != PADDING)[..., None], padded.clamp(min=0)
        wording = self.rotation[:, : tokens.shape[1]] @ (normalize(self.codes(tokens), dim=-1) * is_real)
        weights = is_real[..., 0].to(self.meanings.weight.dtype)
        meaning = nn.functional.embedding_bag(tokens, self.meanings.weight, mode="sum", per_sample_weights=weights)
        parts = normalize(wording.flatten(1)) * (1 - MEANING_SHARE) ** 0.5, normalize(meaning) * MEANING_SHARE**0.5
        return torch.cat(parts, 1)

    def decode(self, concepts: Tensor, temperature: float) -> list[str]:
        end, clues, past = self.tokenizer.eos_token_id, self._read(concepts), None
        table, running = self._token_table(), torch.arange(len(concepts), device=concepts.device)
        written = running.new_full((len(concepts), self.max_tokens), end)
        tokens, vocabulary = written[:, :1], len(self.tokenizer)
        for step in range(self.max_tokens - 1):
            logits, past = self._logits(tokens, clues, table, step, past)
            logits = logits[:, 0, :vocabulary].float()
            tokens = (logits / temperature).softmax(1).multinomial(1) if temperature else logits.argmax(1, keepdim=True)
            written[running, step] = tokens[:, 0]
            if not (goes_on := tokens[:, 0] != end).any():
                break
            if not goes_on.all():
                running, tokens, past = running[goes_on], tokens[goes_on], [layer[:, goes_on] for layer in past]
                clues = Clues(*(clue[goes_on] for clue in clues))
        return [self.tokenizer.decode(ids[: ids.index(end)]) for ids in written.tolist()]

    def token_loss(self, concepts: Tensor, ids: list[list[int]]) -> Tensor:
        order, table = sorted(range(len(ids)), key=lambda row: len(ids[row])), self._token_table()
        losses, chunk = [], CPU_LOSS_CHUNK if concepts.is_cpu else ACCELERATOR_LOSS_CHUNK
        for rows in (order[start : start + chunk] for start in range(0, len(ids), chunk)):
            labels = pad([[self.tokenizer.eos_token_id, *ids[row]] for row in rows], PADDING, concepts.device)
            logits, _ = self._logits(labels[:, :-1].clamp(min=0), self._read(concepts[rows]), table)
            losses.append(nn.functional.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten(), reduction="sum"))
        return torch.stack(losses).sum() / sum(map(len, ids))

    def _read(self, concepts: Tensor) -> Clues:
        wording, meaning = concepts.split(self.part_sizes, 1)
        slots = self.rotation.T @ wording.unflatten(1, (self.max_tokens, -1))
        clarity = concepts.square().sum(1).clamp(max=1)
        inputs = self.read_slot(slots) + self.read_meaning(torch.cat([meaning, clarity[:, None]], 1))[:, None]
        token_bias = linear(MEANING_TRUST * meaning, self.meanings.weight)
        return Clues(slots, inputs + self.embed_positions.weight, token_bias, clarity)

    def _token_table(self) -> Tensor:
        """[V, width + slot size], so that one product scores both what the decoder expects and what a slot holds."""
        return torch.cat([self.embed_tokens.weight, normalize(self.codes.weight)], 1)

    def _logits(
        self, tokens: Tensor, clues: Clues, table: Tensor, start: int = 0, past: list[KeysValues] | None = None
    ) -> tuple[Tensor, list[KeysValues]]:
        places = slice(start, start + tokens.shape[1])
        states, past = self.layers(self.embed_tokens(tokens) + clues.inputs[:, places], past=past)
        trust = WORDING_TRUST * (self.trust(states) + CLEAN_TRUST * clues.clarity[:, None, None]).exp()
        logits = linear(torch.cat([states, trust * clues.slots[:, places]], -1), table)
        return logits + clues.token_bias[:, None], past


class SonarCodec(Codec):
    """SONAR (Duquenne et al., 2023), through its ports to plain transformers.

    Its weights are for non-commercial use. They are fetched when first needed, and never saved with a model.
    """

    batch_size = 64
    max_tokens = 256
    placement: Tensor  # follows the model to its device and dtype

    def __init__(self, config: LCMConfig) -> None:
        super().__init__()
        self.config = config
        self.register_buffer("placement", torch.empty(0), persistent=False)
        self.ports: dict[str, PreTrainedModel] = {}  # not submodules, which would be saved

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return AutoTokenizer.from_pretrained(self.config.sonar_encoder, trust_remote_code=False)

    def tokenize(self, sentences: list[str]) -> list[list[int]]:
        encoded = self.tokenizer(sentences, add_special_tokens=False, split_special_tokens=True, verbose=False)
        language, end = self._language_id(), self.tokenizer.eos_token_id
        return [[language, *ids, end] for ids in encoded.input_ids]

    def encode(self, ids: list[list[int]]) -> Tensor:
        encoder = self._port(M2M100Encoder, self.config.sonar_encoder)
        tokens = pad(ids, encoder.config.pad_token_id, self.placement.device)
        is_real = tokens != encoder.config.pad_token_id
        states = encoder(input_ids=tokens, attention_mask=is_real.long()).last_hidden_state
        return (states * is_real[..., None]).sum(1) / is_real.sum(1, keepdim=True)

    def decode(self, concepts: Tensor, temperature: float) -> list[str]:
        written = self._port(M2M100ForConditionalGeneration, self.config.sonar_decoder).generate(
            encoder_outputs=BaseModelOutput(concepts[:, None]),
            forced_bos_token_id=self._language_id(),
            max_length=self.max_tokens,
            **{"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False},
        )
        return self.tokenizer.batch_decode(written[:, 2:], skip_special_tokens=True)  # after the start and language

    def token_loss(self, concepts: Tensor, ids: list[list[int]]) -> Tensor:
        decoder = self._port(M2M100ForConditionalGeneration, self.config.sonar_decoder)
        labels = pad(ids, PADDING, concepts.device)
        return decoder(encoder_outputs=BaseModelOutput(concepts[:, None]), labels=labels).loss

    def _language_id(self) -> int:
        number = self.tokenizer.convert_tokens_to_ids(self.config.language)
        if number == self.tokenizer.unk_token_id or "_" not in self.config.language:
            raise InputError(f"language must be a FLORES-200 code such as eng_Latn, not {self.config.language!r}")
        return number

    def _port(self, model_class: type[PreTrainedModel], source: str) -> PreTrainedModel:
        if (key := f"{model_class.__name__} {source}") not in self.ports:
            with torch.inference_mode(False):  # a loss may pass through it later
                port = model_class.from_pretrained(source).requires_grad_(False)
            if (width := port.config.d_model) != self.config.concept_size:
                raise InputError(f"{source} has vectors of width {width}, not concept_size {self.config.concept_size}")
            self.ports[key] = port
        port = self.ports[key]
        is_placed = (port.device, port.dtype) == (self.placement.device, self.placement.dtype)
        return port if is_placed else port.to(self.placement)
