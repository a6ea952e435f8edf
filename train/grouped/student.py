"""A grouped model in training: what learns under each recipe, and from which loss."""

from random import Random
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from longreach.convert.grouped.trained import trained_prefixes
from longreach.train.grouped.batches import reply_log_probs
from longreach.train.grouped.shards import Example

# Of the text alone. Its groups come out a little larger, since they leave room for a focus.
LEAST_RATIO, MOST_RATIO = 1.7, 4.2
LEANING = 1.5  # towards low ratios, where more of a loss can be learned away


def divergence(log_probs: Tensor, top_ids: Tensor, top_log_probs: Tensor) -> Tensor:
    """The KL per token from a teacher to `log_probs` [R, V]. What is not among its likeliest counts as one token."""
    ours = log_probs.gather(1, top_ids)
    our_rest, their_rest = ((1 - top.exp().sum(1)).clamp(min=1e-4) for top in (ours, top_log_probs))
    return ((top_log_probs.exp() * (top_log_probs - ours)).sum(1) + their_rest * (their_rest / our_rest).log()).mean()


class Student:
    """`template_tokens` is the length of a prompt that has no text."""

    def __init__(self, model: PreTrainedModel, template_tokens: int) -> None:
        self.grouped, self.template_tokens, self.step = model, template_tokens, 0
        self.distils, self.policy = model.config.group_merging is not None, model.config.merging_policy or "words"
        model.config.group_min_tokens = 0
        prefixes = trained_prefixes(model.config.group_merging) + (() if self.distils else ("model.layers.0.",))
        for name, weights in model.named_parameters():
            weights.requires_grad_(name.startswith(prefixes))

    @staticmethod
    def collate(examples: list[Example]) -> dict[str, Any]:
        """Trainer can move only plain tuples to a device."""
        seeds = torch.stack([example.prompt_ids.sum() for example in examples])
        return {"batch": {"seeds": seeds, "rows": list(map(tuple, examples))}}

    def loss(self, seeds: Tensor, rows: list[tuple[Any, ...]]) -> Tensor:
        examples = [Example(*row) for row in rows]
        # A ratio depends on the example and the step alone, so resuming and more processes change nothing.
        losses = []
        for example, seed in zip(examples, seeds.tolist(), strict=True):
            ratio = self._ratio(example, Random(f"{seed} {self.grouped.training and self.step}"))
            ids = example.prompt_ids, example.reply_ids, example.request_mask
            log_probs = reply_log_probs(self.grouped, *ids, group_ratio=ratio, group_policy=self.policy)
            if self.distils and example.top_ids.numel():
                losses.append(divergence(log_probs, example.top_ids, example.top_log_probs))
            else:
                losses.append(nn.functional.nll_loss(log_probs, example.reply_ids))
        # Several processes must agree on what has a gradient, though one may have drawn no group.
        grouper = (weights for weights in self.grouped.model.grouper.parameters() if weights.requires_grad)
        return torch.stack(losses).mean() + sum(0 * weights.sum() for weights in grouper)

    def _ratio(self, example: Example, random: Random) -> float | str:
        if self.policy == "words":
            return "auto"
        tokens, exact = len(example.prompt_ids), self.template_tokens + int(example.request_mask.sum())
        text_ratio = LEAST_RATIO * (MOST_RATIO / LEAST_RATIO) ** random.random() ** LEANING
        return max(tokens / (exact + (tokens - exact) / text_ratio), 1)
