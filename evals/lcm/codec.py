"""Measures a codec: what survives the round trip, and whether sentences that mean alike lie close."""

from random import Random

import sacrebleu
import torch
from torch import Tensor, nn

from longreach.common.errors import InputError
from longreach.modeling_lcm import LCMModel
from longreach.train.lcm.sentence_teacher import embed_sentences

NOISE_LEVELS = (0.0, 0.25, 0.5)  # of the vector's length
NEIGHBOURS = 10


def measure_codec(model: LCMModel, documents: list[str], count: int, reference: str | None) -> dict[str, float]:
    """On up to `count` distinct sentences. `reference` is a sentence embedder that likeness is compared with."""
    distinct = list(dict.fromkeys(sentence for text in documents for sentence in model.split_into_concepts(text)))
    if len(distinct) <= NEIGHBOURS:
        raise InputError(f"the data has {len(distinct)} distinct sentences, but needs more than {NEIGHBOURS}")
    sentences = Random(0).sample(distinct, min(count, len(distinct)))
    concepts, report = model.encode(sentences), {"sentences": float(len(sentences))}
    noise = nn.functional.normalize(torch.randn(concepts.shape, generator=torch.Generator().manual_seed(0)))
    for level in NOISE_LEVELS:
        decoded = model.decode(concepts + level * concepts.norm(dim=1, keepdim=True) * noise.to(concepts))
        report[f"bleu_at_noise_{level:g}"] = sacrebleu.corpus_bleu(decoded, [sentences]).score
    if reference:
        ours, theirs = map(_cosines, (concepts.cpu(), embed_sentences(reference, sentences, model.device)))
        pairs = torch.ones_like(ours, dtype=torch.bool).triu(1)
        ranks = torch.stack([cosines[pairs].argsort().argsort() for cosines in (ours, theirs)]).double()
        report["spearman"] = ranks.corrcoef()[0, 1].item()
        is_near = ours.topk(NEIGHBOURS).indices == theirs.argmax(1, keepdim=True)
        report[f"nearest_within_{NEIGHBOURS}"] = is_near.any(1).float().mean().item()
    return {name: round(value, 3) for name, value in report.items()}


def _cosines(vectors: Tensor) -> Tensor:
    directions = nn.functional.normalize(vectors.float())
    return (directions @ directions.T).fill_diagonal_(-1)
