"""Measures how a language model holds up past its training length: perplexity, and recall."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from longreach.common.errors import InputError
from longreach.data.tokens import tokenize_corpus
from longreach.evals.walsh.recall import BATCH_TOKENS, DEPTHS, TASKS, mean_recall, measure_recall


def measure_lengths(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    documents: list[str],
    multiples: list[int],
    tokens: int,
    trials: int,
    tasks: Sequence[str] = tuple(TASKS),
) -> dict[str, Any]:
    """Every length is scored on the same tokens. Lengths are multiples of the model's training length."""
    if not (base := getattr(model.config, "training_length", None)):
        raise InputError(f"{model.name_or_path} does not state its training_length: give --training-length")
    stretch = base * math.lcm(*multiples)
    if base * max(multiples) > getattr(model.config, "max_position_embeddings", math.inf):
        raise InputError(f"{max(multiples)} x {base} tokens exceed the positions of {model.name_or_path}")
    corpus = torch.from_numpy(tokenize_corpus(documents, tokenizer)).long()
    if len(corpus) <= stretch:
        raise InputError(f"these lengths need over {stretch} tokens of text, but the data has {len(corpus)}")
    count = max(min(tokens, len(corpus) - 1) // stretch, 1)
    starts = torch.linspace(0, len(corpus) - stretch - 1, count, dtype=torch.float64).long()
    stretches = corpus[starts[:, None] + torch.arange(stretch + 1)]
    scored_bytes = sum(len(text.encode()) for text in tokenizer.batch_decode(stretches[:, 1:]))

    by_length, losses = [], {}
    for multiple in tqdm(multiples, desc=model.name_or_path, unit="length", disable=None):
        length = base * multiple
        losses[length] = token_losses(model, stretches.unfold(1, length + 1, length).flatten(0, 1))
        by_depth = {
            task: [measure_recall(model, tokenizer, corpus, task, length, depth, trials) for depth in DEPTHS]
            for task in tasks
        }
        by_length.append(
            {
                "multiple": multiple,
                "length": length,
                "perplexity": round(losses[length].mean().exp().item(), 2),
                "bits_per_byte": round(losses[length].sum().item() / math.log(2) / scored_bytes, 3),
                "recall": {task: mean_recall(cells, base) for task, cells in by_depth.items()},
                **by_depth,
            }
        )
    longest = losses[max(losses)]
    edges = sorted({0, *(min(2**power, max(losses)) for power in range(3, max(losses).bit_length() + 1))})
    by_position = [
        {"start": start, "stop": stop, "perplexity": round(longest[:, start:stop].mean().exp().item(), 2)}
        for start, stop in pairwise(edges)
    ]
    sizes = {"parameters": model.num_parameters(), "training_length": base, "scored_tokens": longest.numel()}
    return sizes | {"by_length": by_length, "by_position": by_position}


@torch.no_grad()
def token_losses(model: PreTrainedModel, windows: Tensor) -> Tensor:
    """[W, T + 1] -> [W, T], in nats."""
    losses = []
    for batch in windows.to(model.device).split(max(BATCH_TOKENS // windows.shape[1], 1)):
        logits = model(batch[:, :-1], use_cache=False).logits.float()
        losses.append(torch.nn.functional.cross_entropy(logits.mT, batch[:, 1:], reduction="none"))
    return torch.cat(losses).cpu()
