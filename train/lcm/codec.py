"""Trains the small codec to decode clean vectors exactly, and blends of them into likely sentences.

N sentences in a batch, which come in passages.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import set_seed

from longreach.common.cpu_kernels import with_cpu_kernels
from longreach.common.errors import InputError
from longreach.configuration_lcm import LCMConfig
from longreach.data.rows import read_corpus
from longreach.data.tokens import train_tokenizer
from longreach.lcm.codecs import SmallCodec
from longreach.modeling_lcm import END_OF_TEXT, LCMModel
from longreach.store.devices import pick_device
from longreach.store.loading import load_tokenizer
from longreach.train.lcm.meanings import fit_meanings
from longreach.train.lcm.run import initial_model, train_concept_model
from longreach.train.lcm.sentence_teacher import embed_sentences
from longreach.train.run_folder import Run

PASSAGE_SENTENCES = 24
CLEAN_SHARE = 0.1
MISSPELT_SHARE = 0.15  # of a clean sentence's tokens, so that the decoder believes a clean vector over itself
MAX_OWN_WEIGHT = 0.5  # of a sentence in its blend
MAX_NOISE = 0.3  # of the vector's length


@dataclass(frozen=True)
class Recipe:
    """All that decides a run's result. `longreach train codec --help` explains each field."""

    data: list[str]
    split: str
    column: str
    init: str | None
    teacher: str | None
    splitter: str
    vocab_size: int
    width: int
    layers: int
    heads: int
    optimizer: str
    steps: int
    batch_size: int
    learning_rate: float
    seed: int


def train_codec(run: Run, save_steps: int) -> None:
    recipe: Recipe = run.recipe
    documents = read_corpus(recipe.data, recipe.split, recipe.column)
    run.note_corpus(documents)
    set_seed(recipe.seed)
    model = _codec_of_init(run) if recipe.init else _new_codec(run, documents)
    codec = cast(SmallCodec, model.codec)

    sentences: list[str] = []
    passages: list[Tensor] = []
    for document in documents:
        start = len(sentences)
        sentences += [*model.split_into_concepts(document), END_OF_TEXT]
        passages += torch.arange(start, len(sentences)).tensor_split(
            math.ceil((len(sentences) - start) / PASSAGE_SENTENCES)
        )
    if recipe.teacher and not run.checkpoint:
        distinct = list(dict.fromkeys(sentences))
        vectors = embed_sentences(recipe.teacher, distinct, pick_device(None))
        fit_meanings(model, distinct, vectors, recipe)
    if recipe.teacher:  # the decoder would pull the vectors away from the teacher's
        codec.meanings.requires_grad_(False)
        codec.codes.requires_grad_(False)

    def collate(batch: list[Tensor]) -> dict[str, Any]:
        rows = torch.cat(batch).tolist()
        return {"passage_sizes": torch.tensor(list(map(len, batch))), "sentences": [sentences[row] for row in rows]}

    train_concept_model(model, partial(_loss, model), passages, collate, run, save_steps)  # type: ignore[arg-type]


def _new_codec(run: Run, documents: list[str]) -> LCMModel:
    recipe, checkpoint = cast(Recipe, run.recipe), run.checkpoint
    tokenizer = load_tokenizer(str(checkpoint)) if checkpoint else train_tokenizer(documents, recipe.vocab_size)
    sizes = {"codec_hidden_size": recipe.width, "codec_layers": recipe.layers, "codec_heads": recipe.heads}
    model = LCMModel(LCMConfig(predictor_type=None, splitter=recipe.splitter, vocab_size=len(tokenizer), **sizes))
    cast(SmallCodec, model.codec).tokenizer = tokenizer
    return model


def _codec_of_init(run: Run) -> LCMModel:
    """Without its predictor, which would not fit the new vectors."""
    source = initial_model(run)
    if source.config.codec_type != "small":
        raise InputError(f"{run.recipe.init} has the codec {source.config.codec_type}, which cannot be trained")
    fields = {name: getattr(source.config, name) for name in LCMConfig.__annotations__}
    model = LCMModel(LCMConfig(**fields | {"predictor_type": None, "splitter": run.recipe.splitter}))
    model.codec = source.codec.requires_grad_(True)
    return model


@with_cpu_kernels
def _loss(model: LCMModel, passage_sizes: Tensor, sentences: list[str]) -> Tensor:
    codec = model.codec
    ids = codec.tokenize(sentences)
    concepts, passage = codec.encode(ids), torch.repeat_interleave(passage_sizes)
    is_clean = torch.rand(len(ids), device=concepts.device) < CLEAN_SHARE
    for row in is_clean.nonzero()[:, 0].tolist():
        ids[row] = _misspell(ids[row], len(codec.tokenizer))
    vectors = torch.where(is_clean[:, None], codec.encode(ids), _blend(concepts, passage))
    noise = nn.functional.normalize(torch.randn_like(vectors)) * vectors.detach().norm(dim=1, keepdim=True)
    return codec.token_loss(vectors + MAX_NOISE * torch.rand_like(noise[:, :1]) * noise, ids)


def _misspell(ids: list[int], vocabulary: int) -> list[int]:
    tokens = torch.tensor(ids[:-1], dtype=torch.long)
    others = torch.randint_like(tokens, 1, vocabulary)  # token 0 ends a sentence
    return torch.where(torch.rand(len(tokens)) < MISSPELT_SHARE, others, tokens).tolist() + ids[-1:]


def _blend(concepts: Tensor, passage: Tensor) -> Tensor:
    """Each vector mixed with others of its passage, often until nothing of it is left. A prediction is such a blend."""
    itself = torch.eye(len(concepts), device=concepts.device)
    others = torch.rand_like(itself) ** 3 * (passage[:, None] == passage) * (1 - itself)
    own = MAX_OWN_WEIGHT * torch.rand_like(itself[:, :1]) ** 3
    return (own * itself + (1 - own) * nn.functional.normalize(others, p=1)) @ concepts
