"""How well a token and its position can each be read back from their sum, by linear probes."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from longreach.modeling_walsh import position_code

SAMPLES = 20_000


def sinusoidal_code(positions: Tensor, width: int) -> Tensor:
    """The code of Vaswani et al. (2017)."""
    angles = positions[:, None] * 10_000 ** (-torch.arange(0, width, 2) / width)
    return torch.cat([angles.sin(), angles.cos()], dim=1)[:, :width]


@torch.no_grad()
def read_back(model: PreTrainedModel) -> dict[str, dict[str, float]]:
    """The share of tokens and of positions that come back exactly, for the model's code and an equally loud sinusoid.

    The embeddings are random, with the trained ones' scale, since those have adapted to the Walsh code.
    """
    config, generator = model.config, torch.Generator().manual_seed(0)
    every_position = torch.arange(config.max_position_embeddings)
    walsh = position_code(every_position, config)
    sinusoid = sinusoidal_code(every_position, config.hidden_size)
    trained = config.embedding_multiplier * model.model.embed_tokens.weight.float().cpu()
    table = torch.randn(trained.shape, generator=generator) * trained.std()
    tokens = torch.randint(len(table), (2 * SAMPLES,), generator=generator)
    positions = torch.randint(len(walsh), (2 * SAMPLES,), generator=generator)

    report = {}
    for name, codes in (("walsh", walsh), ("sinusoidal", sinusoid * walsh.norm() / sinusoid.norm())):
        sums = table[tokens] + codes[positions]
        report[name] = {"token": _probe(sums, table, tokens), "position": _probe(sums, codes, positions)}
    return report


def _probe(sums: Tensor, table: Tensor, labels: Tensor) -> float:
    """Linear discriminant analysis: whiten the other summand on half the samples, and match the rest to a row."""
    others = (sums - table[labels])[:SAMPLES]
    variances, directions = torch.linalg.eigh(others.T.cov())
    whiten = directions / (variances + 1e-3 * variances.mean()).sqrt()
    rows, queries = table @ whiten, (sums[SAMPLES:] - others.mean(0)) @ whiten
    nearest = torch.cat([torch.cdist(part, rows).argmin(1) for part in queries.split(1000)])
    return round((nearest == labels[SAMPLES:]).float().mean().item(), 3)
