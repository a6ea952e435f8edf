"""The context tower that all predictors share, and their heads. They deal in normalised vectors.

B rows, T new concepts, S concepts in all, D concept width, W width, H heads, K codebooks.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..configuration_lcm import LCMConfig
from .layers import KeysValues, Stack, ZeroStartLinear

OPENING_POSITIONS = 32  # each has a code of its own; later ones share the last, and are told apart by distance
RECALL_WIDTH = 32
K_MEANS_ROUNDS = 8
CONTRAST_TEMPERATURE = 0.08
# Beside the token loss, which alone lets a prediction stray from real vectors, and stay vague.
DISTANCE_WEIGHT, CONTRAST_WEIGHT = 2.0, 1.5

# Diffusion, as in the paper.
TRAINING_STEPS = 100
CONTEXT_DROPOUT = 0.15
GUIDANCE_RESCALE = 0.7
INITIAL_NOISE = 0.6
EPSILON_SCALING = 1.00045


class Context(NamedTuple):
    concepts: Tensor  # [B, S, D]
    is_real: Tensor  # [B, S]
    states: Tensor  # [B, S, W]
    past: list[KeysValues]
    bias: Tensor  # [B, H, T, S]: what the last T may attend to

    @property
    def new_states(self) -> Tensor:
        return self.states[:, -self.bias.shape[2] :]


class Targets(NamedTuple):
    """The concept that follows each one of a context."""

    concepts: Tensor  # [B, T, D]
    is_scored: Tensor  # [B, T]
    undo_normaliser: Callable[[Tensor], Tensor]
    token_loss: Callable[[Tensor], Tensor]  # of the scored sentences, given a vector for each in the codec's space


class Predictor(nn.Module, ABC):
    is_scored_by_sampling = False

    def __init__(self, config: LCMConfig) -> None:
        super().__init__()
        self.config = config
        self.pre_net = nn.Sequential(nn.Dropout(config.dropout), nn.Linear(config.concept_size, config.hidden_size))
        self.embed_positions = nn.Embedding(OPENING_POSITIONS, config.hidden_size)
        self.tower = Stack(config.hidden_size, config.num_hidden_layers, config.num_attention_heads, config.dropout)

    def read(self, concepts: Tensor, is_real: Tensor, earlier: Context | None = None) -> Context:
        """Causal, with ALiBi's penalty for distance (Press et al., 2022). Padding may stand on either side."""
        new, heads, device = concepts.shape[1], self.config.num_attention_heads, concepts.device
        concepts = concepts.masked_fill(~is_real[..., None], 0)
        hidden = self.pre_net(concepts)
        if earlier is not None:
            concepts, is_real = torch.cat([earlier.concepts, concepts], 1), torch.cat([earlier.is_real, is_real], 1)
        positions = is_real.cumsum(1) - 1
        hidden = hidden + self.embed_positions(positions[:, -new:].clamp(0, OPENING_POSITIONS - 1))

        columns = torch.arange(concepts.shape[1], device=device)
        steps_back = columns[-new:, None] - columns
        is_visible = (steps_back == 0) | ((steps_back > 0) & is_real[:, None])
        distances = (positions[:, -new:, None] - positions[:, None]).float().masked_fill(~is_visible, torch.inf)
        slopes = 2 ** -torch.linspace(0, 6, heads, device=device)
        bias = (-slopes[:, None, None] * distances[:, None]).to(hidden.dtype)

        states, past = self.tower(hidden, bias, earlier.past if earlier else None)
        return Context(concepts, is_real, torch.cat([earlier.states, states], 1) if earlier else states, past, bias)

    def fit(self, concepts: Tensor) -> None:
        """Sets what is fitted to a sample [N, D] before training."""

    @abstractmethod
    def predict(self, context: Context, do_sample: bool = False) -> Tensor:
        """[B, T, D]: the concept after each new one."""

    @abstractmethod
    def losses(self, context: Context, targets: Tensor) -> Tensor:
        """[B, T]"""

    def loss(self, context: Context, targets: Targets) -> Tensor:
        return self.losses(context, targets.concepts)[targets.is_scored].mean()


class BasePredictor(Predictor):
    """Regression. It also recalls a blend of earlier concepts, which carries over names that it never trained on."""

    def __init__(self, config: LCMConfig) -> None:
        super().__init__(config)
        self.post_net = ZeroStartLinear(config.hidden_size, config.concept_size)
        self.recall_query_key = nn.Linear(config.hidden_size, 2 * RECALL_WIDTH, bias=False)
        self.recall_gate = nn.Linear(config.hidden_size, config.concept_size)

    def predict(self, context: Context, do_sample: bool = False) -> Tensor:
        states, (queries, keys) = context.new_states, self.recall_query_key(context.states).chunk(2, -1)
        scores = queries[:, -states.shape[1] :] @ keys.mT / RECALL_WIDTH + context.bias[:, -1]
        recalled = scores.softmax(-1) @ context.concepts
        # A blend is far smaller than the tower's states.
        return self.post_net(states) / states.shape[-1] ** 0.5 + self.recall_gate(states).sigmoid() * recalled

    def losses(self, context: Context, targets: Tensor) -> Tensor:
        return (self.predict(context) - targets).square().mean(-1)


class TokenLossPredictor(BasePredictor):
    """Learns by the loss of the next sentence's tokens, through the codec (SONAR-LLM, arXiv 2508.05305)."""

    def loss(self, context: Context, targets: Targets) -> Tensor:
        predicted, is_scored = self.predict(context), targets.is_scored
        distance = nn.functional.mse_loss(predicted[is_scored], targets.concepts[is_scored])
        predicted, truth = map(targets.undo_normaliser, (predicted, targets.concepts))
        contrast = contrastive_losses(predicted, truth, is_scored)[is_scored].mean()
        return targets.token_loss(predicted[is_scored]) + DISTANCE_WEIGHT * distance + CONTRAST_WEIGHT * contrast


def contrastive_losses(predicted: Tensor, targets: Tensor, is_real: Tensor) -> Tensor:
    """[B, T]: of telling each target from the later ones of its row, by their cosines to the prediction."""
    cosines = nn.functional.normalize(predicted, dim=-1) @ nn.functional.normalize(targets, dim=-1).mT
    is_rival = torch.ones_like(cosines, dtype=torch.bool).triu(1) & is_real[:, None]
    margins = (cosines - cosines.diagonal(dim1=1, dim2=2)[..., None]) / CONTRAST_TEMPERATURE
    return (nn.functional.softplus(margins) * is_rival).sum(-1) / is_rival.sum(-1).clamp(min=1)


class QuantisedPredictor(Predictor):
    """Picks a vector from each residual codebook in turn, from coarse to fine."""

    codebooks: Tensor  # [K, size, D]

    def __init__(self, config: LCMConfig) -> None:
        super().__init__(config)
        width = config.hidden_size
        self.register_buffer("codebooks", torch.empty(config.num_codebooks, config.codebook_size, config.concept_size))
        self.embed_levels = nn.Embedding(config.num_codebooks, width)
        self.read_sum = nn.Linear(config.concept_size, width)
        self.head = nn.Sequential(nn.Linear(width, width), nn.GELU(), ZeroStartLinear(width, config.concept_size))
        self.code_bias = nn.Embedding(config.num_codebooks, config.codebook_size)

    def fit(self, concepts: Tensor) -> None:
        """K-means, on what the earlier codebooks leave."""
        for codebook in self.codebooks:
            codebook.copy_(concepts[torch.randint(len(concepts), codebook.shape[:1])])
            for _ in range(K_MEANS_ROUNDS):
                members = nn.functional.one_hot(_nearest(concepts, codebook), len(codebook)).T.to(concepts)
                codebook.copy_((members @ concepts + codebook) / (members.sum(1, keepdim=True) + 1))
            concepts = concepts - codebook[_nearest(concepts, codebook)]

    def predict(self, context: Context, do_sample: bool = False) -> Tensor:
        total = torch.zeros_like(context.concepts[:, -context.bias.shape[2] :])
        for level, codebook in enumerate(self.codebooks):
            logits = self._logits(context, total, level).float()
            choices = torch.distributions.Categorical(logits=logits).sample() if do_sample else logits.argmax(-1)
            total = total + codebook[choices]
        return total

    def losses(self, context: Context, targets: Tensor) -> Tensor:
        total, losses = torch.zeros_like(targets), []
        for level, codebook in enumerate(self.codebooks):
            choices = _nearest(targets - total, codebook)
            losses.append(
                nn.functional.cross_entropy(self._logits(context, total, level).mT, choices, reduction="none")
            )
            total = total + codebook[choices]
        return torch.stack(losses).mean(0)

    def _logits(self, context: Context, total: Tensor, level: int) -> Tensor:
        wanted = self.head(context.new_states + self.read_sum(total) + self.embed_levels.weight[level])
        return wanted @ self.codebooks[level].T / total.shape[-1] ** 0.5 + self.code_bias.weight[level]


def _nearest(vectors: Tensor, codebook: Tensor) -> Tensor:
    return (2 * vectors @ codebook.T - codebook.square().sum(1)).argmax(-1)


def signal_and_noise(steps: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
    """The cosine schedule, with no signal left at the last step."""
    angles = steps[..., None] * (math.pi / 2 / TRAINING_STEPS)
    return angles.cos().to(like), angles.sin().to(like)


class DiffusionPredictor(Predictor):
    """A noisy vector attends to itself and to the clean concepts before it."""

    is_scored_by_sampling = True  # its fixed noise is one draw among many

    def __init__(self, config: LCMConfig) -> None:
        super().__init__(config)
        self.noisy_net = nn.Linear(config.concept_size, config.hidden_size)
        self.embed_step = nn.Sequential(
            nn.Linear(2, config.hidden_size), nn.SiLU(), nn.Linear(config.hidden_size, config.hidden_size)
        )
        self.post_net = ZeroStartLinear(config.hidden_size, config.concept_size)

    @abstractmethod
    def memory(self, context: Context) -> list[KeysValues]: ...

    @abstractmethod
    def attend(self, hidden: Tensor, step: Tensor, bias: Tensor, memory: list[KeysValues]) -> Tensor: ...

    def denoise(self, noisy: Tensor, steps: Tensor, bias: Tensor, memory: list[KeysValues]) -> Tensor:
        """The clean vectors. What the noisy ones show of them passes by the layers, which may be narrower than D."""
        signal, noise = signal_and_noise(steps, noisy)
        itself = torch.eye(noisy.shape[1], device=bias.device).log().to(bias).expand(*bias.shape[:2], -1, -1)
        step = self.embed_step(torch.cat([signal, noise], -1))
        states = self.attend(self.noisy_net(signal * noisy), step, torch.cat([bias, itself], -1), memory)
        return signal * noisy + noise * self.post_net(states) / states.shape[-1] ** 0.5

    def losses(self, context: Context, targets: Tensor) -> Tensor:
        steps = torch.randint(1, TRAINING_STEPS + 1, targets.shape[:2], device=targets.device)
        signal, noise = signal_and_noise(steps, targets)
        is_blind = torch.rand(steps.shape, device=targets.device) < CONTEXT_DROPOUT
        bias = context.bias.masked_fill(is_blind[:, None, :, None], -torch.inf)
        clean = self.denoise(signal * targets + noise * torch.randn_like(targets), steps, bias, self.memory(context))
        return (clean - targets).square().mean(-1)

    def predict(self, context: Context, do_sample: bool = False) -> Tensor:
        """DDIM with guidance. Without `do_sample`, every position starts from one fixed noise."""
        like = context.concepts[:, -context.bias.shape[2] :]
        seeded = torch.Generator().manual_seed(0)  # on the CPU, so that every device gets the same noise
        fixed = torch.randn(like.shape[-1], generator=seeded, device="cpu").to(like).expand_as(like)
        noisy = INITIAL_NOISE * (torch.randn_like(like) if do_sample else fixed)
        # Each row twice: with its context, and without.
        bias = torch.cat([context.bias, torch.full_like(context.bias, -torch.inf)])
        memory = [layer.repeat(1, 2, 1, 1, 1) for layer in self.memory(context)]
        for step, following in pairwise(
            torch.linspace(TRAINING_STEPS, 0, self.config.sampling_steps + 1, device="cpu")
        ):
            seeing, blind = self.denoise(noisy.repeat(2, 1, 1), step, bias, memory).chunk(2)
            guided = blind + self.config.guidance_scale * (seeing - blind)
            shrink = seeing.std(-1, keepdim=True) / guided.std(-1, keepdim=True).clamp(min=1e-4)
            clean = guided.lerp(guided * shrink, GUIDANCE_RESCALE)
            (signal, noise), (next_signal, next_noise) = signal_and_noise(step, like), signal_and_noise(following, like)
            noisy = next_signal * clean + next_noise * (noisy - signal * clean) / (noise * EPSILON_SCALING)
        return noisy


class OneTowerPredictor(DiffusionPredictor):
    """Denoises with the context tower: the paper's interleaved sequence, with the clean half computed only once."""

    def memory(self, context: Context) -> list[KeysValues]:
        return context.past

    def attend(self, hidden: Tensor, step: Tensor, bias: Tensor, memory: list[KeysValues]) -> Tensor:
        return self.tower(hidden + step, bias, memory)[0]


class TwoTowerPredictor(DiffusionPredictor):
    """Has a denoiser of its own, which attends to the tower's last states and learns the noise level by AdaLN."""

    def __init__(self, config: LCMConfig) -> None:
        super().__init__(config)
        sizes = config.hidden_size, config.num_hidden_layers, config.num_attention_heads
        self.denoiser = Stack(*sizes, config.dropout, is_modulated=True)

    def memory(self, context: Context) -> list[KeysValues]:
        return self.denoiser.remember(context.states)

    def attend(self, hidden: Tensor, step: Tensor, bias: Tensor, memory: list[KeysValues]) -> Tensor:
        return self.denoiser(hidden, bias, memory, condition=step)[0]
