"""Fits the small codec's meanings to a sentence embedder's.

It needs no decoder, so it is quick: the text is gone over several times before the decoder's training starts.
"""

import math
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, pad
from tqdm import trange

from longreach.lcm.codecs import SmallCodec
from longreach.modeling_lcm import LCMModel

PASSES, BATCH_SENTENCES = 5, 384
RATE_GAIN, WEIGHT_DECAY = 2.5, 0.1  # the first is over the decoder's learning rate
RANKING_WEIGHT = 2.0
ALIGNED_SENTENCES = 16_000


def fit_meanings(model: LCMModel, sentences: list[str], vectors: Tensor, recipe: Any) -> None:
    """`vectors` are the teacher's. The wording's codes are fitted too, for they have their part in a cosine."""
    codec, vectors = cast(SmallCodec, model.codec), vectors.to(model.device)
    meanings = _along_main_directions(vectors, codec.part_sizes[1])
    if recipe.init:
        meanings = _turned_to_the_codec(meanings, model, sentences)
    ids, steps = codec.tokenize(sentences), max(PASSES * len(sentences) // BATCH_SENTENCES, recipe.steps)
    tables = [codec.meanings.weight, codec.codes.weight]
    optimiser = torch.optim.AdamW(tables, RATE_GAIN * recipe.learning_rate, weight_decay=WEIGHT_DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, steps)
    for _ in trange(steps, desc="the meanings", unit="step", disable=None):
        rows = torch.randint(len(ids), (min(BATCH_SENTENCES, len(ids)),))
        concepts = codec.encode([ids[row] for row in rows.tolist()])
        likeness = cosine_similarity(concepts.split(codec.part_sizes, 1)[1], meanings[rows]).mean()
        agreement = _agreement(concepts, vectors[rows], is_pair=rows[:, None] != rows)
        (-likeness - RANKING_WEIGHT * agreement).backward()
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()


def _along_main_directions(vectors: Tensor, width: int) -> Tensor:
    directions = torch.linalg.eigh(vectors.T @ vectors).eigenvectors[:, -width:]
    return pad(vectors @ directions, (0, width - directions.shape[1]))


def _turned_to_the_codec(meanings: Tensor, model: LCMModel, sentences: list[str]) -> Tensor:
    """New text has other main directions. Rotating them keeps their cosines, and what the codec has learned."""
    step = math.ceil(len(sentences) / ALIGNED_SENTENCES)
    learned = model.encode(sentences[::step])[:, -meanings.shape[1] :]
    left, _, right = torch.linalg.svd(meanings[::step].T @ learned.to(meanings))
    return meanings @ left @ right


def _agreement(concepts: Tensor, vectors: Tensor, is_pair: Tensor) -> Tensor:
    """The correlation of our cosines with the teacher's."""
    ours, theirs = ((rows @ rows.T)[is_pair] for rows in (concepts, vectors))
    return cosine_similarity(ours - ours.mean(), theirs - theirs.mean(), dim=0)
