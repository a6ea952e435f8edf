"""The logits processors of a request: penalties, a forced tool call, and sampling with its own random generator."""

from collections import deque
from typing import Any

import torch
from torch import Tensor
from transformers import (
    EpsilonLogitsWarper,
    EtaLogitsWarper,
    GenerationConfig,
    LogitsProcessor,
    MinPLogitsWarper,
    PreTrainedTokenizerBase,
    TemperatureLogitsWarper,
    TopHLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
    TypicalLogitsWarper,
)

from longreach.data.messages import THINK_END

# Each option's warper and the value that disables it, in the order in which `generate` applies them.
WARPERS = {
    "temperature": (TemperatureLogitsWarper, 1),
    "top_h": (TopHLogitsWarper, None),
    "top_k": (TopKLogitsWarper, 0),
    "top_p": (TopPLogitsWarper, 1),
    "min_p": (MinPLogitsWarper, 0),
    "typical_p": (TypicalLogitsWarper, 1),
    "epsilon_cutoff": (EpsilonLogitsWarper, 0),
    "eta_cutoff": (EtaLogitsWarper, 0),
}
GENERATE_DEFAULTS = {"top_k": 50}  # what `generate` uses if the generation config has no value


def build_sampling_options(
    options: dict[str, Any], generation_config: GenerationConfig, seed: int | None, device: torch.device
) -> tuple[dict[str, Any], list[LogitsProcessor]]:
    """Return arguments and final logits processors with which `generate` samples as `options` specify.

    `generate` samples only from the global generator, which all requests share. So it runs greedily, and the last
    processor draws the token.
    """

    def get_option(name: str) -> Any:
        values = options.get(name), getattr(generation_config, name, None), GENERATE_DEFAULTS.get(name)
        return next((value for value in values if value is not None), None)

    greedy_options = {name: value for name, value in options.items() if name not in WARPERS} | {"do_sample": False}
    if not get_option("do_sample"):
        return greedy_options, []
    warpers = [
        warper_class(float(value) if name != "top_k" else value)
        for name, (warper_class, neutral_value) in WARPERS.items()
        if (value := get_option(name)) not in (None, neutral_value)
    ]
    return greedy_options, [*warpers, MultinomialSampler(seed, device)]


def _force_tokens(scores: Tensor, token_ids: Tensor) -> Tensor:
    return torch.full_like(scores, -torch.inf).scatter_(1, token_ids, 0.0)


class MultinomialSampler(LogitsProcessor):
    def __init__(self, seed: int | None, device: torch.device) -> None:
        self.generator = torch.Generator(device)
        if seed is None:
            self.generator.seed()
        else:
            self.generator.manual_seed(seed)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        return _force_tokens(scores, torch.multinomial(scores.softmax(-1), 1, generator=self.generator))


class PenaltyProcessor(LogitsProcessor):
    """OpenAI's `presence_penalty` and `frequency_penalty`, which count only generated tokens."""

    def __init__(self, prompt_length: int, presence: float, frequency: float) -> None:
        self.prompt_length, self.presence, self.frequency = prompt_length, presence, frequency

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        counts = input_ids[0, self.prompt_length :].bincount(minlength=scores.shape[1])
        return scores - self.presence * (counts > 0) - self.frequency * counts


class ForceAfterReasoningProcessor(LogitsProcessor):
    """Suppresses `eos_token_ids` until the model generates `</think>`, and then forces `forced_ids`."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, prompt_length: int, forced_ids: list[int], eos_token_ids: list[int]
    ) -> None:
        self.tokenizer, self.prompt_length, self.eos_token_ids = tokenizer, prompt_length, eos_token_ids
        self.forced_ids, self.is_reasoning = deque(forced_ids), True

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self.is_reasoning:
            recent_ids = input_ids[0, self.prompt_length :][-len(THINK_END) :]  # at most one token per character
            self.is_reasoning = THINK_END not in self.tokenizer.decode(recent_ids)
        if self.is_reasoning:
            return scores.index_fill(1, input_ids.new_tensor(self.eos_token_ids), -torch.inf)
        return _force_tokens(scores, input_ids.new_tensor([[self.forced_ids.popleft()]])) if self.forced_ids else scores
