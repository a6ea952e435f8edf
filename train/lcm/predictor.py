"""Trains a predictor on prepared concepts. The codec stays as it is."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from accelerate.utils import reduce
from torch import Tensor, nn
from transformers import set_seed

from longreach.common.errors import InputError
from longreach.configuration_lcm import LCMConfig
from longreach.modeling_lcm import LCMModel
from longreach.store.families import load_concept_model
from longreach.store.loading import read_config
from longreach.train.lcm.concepts import CODEC_FOLDER, DATA_FILES, PreparedConcepts, pad_concepts
from longreach.train.lcm.run import initial_model, train_concept_model
from longreach.train.prepared import data_digest, read_metadata
from longreach.train.run_folder import Run

FITTED_SENTENCES = 16_000
MIN_AGREEMENT = 0.999  # the cosine of two codecs' vectors, which rounding to half precision leaves above this


@dataclass(frozen=True)
class Recipe:
    """All that decides a run's result. `longreach train lcm --help` explains each field."""

    prepared: str
    init: str | None
    predictor: str
    width: int
    layers: int
    heads: int
    dropout: float
    optimizer: str
    steps: int
    batch_size: int
    learning_rate: float
    seed: int


def train_lcm(run: Run, save_steps: int) -> None:
    recipe: Recipe = run.recipe
    prepared = Path(recipe.prepared)
    read_metadata(prepared, "lcm")
    source = load_concept_model(str(prepared / CODEC_FOLDER))
    data = PreparedConcepts(prepared, source.config.concept_size)
    run.note_input("prepared", data_digest(prepared / name for name in DATA_FILES))
    set_seed(recipe.seed)
    if recipe.init:
        model = initial_model(run)
        _check_init(model, data, recipe)
    else:
        model = _new_model(recipe)
        model.fit(data.sample(FITTED_SENTENCES))
    model.codec = source.codec.requires_grad_(False)
    train_concept_model(model, partial(_loss, model), data, _collate, run, save_steps)


def _new_model(recipe: Recipe) -> LCMModel:
    fields = {"hidden_size": recipe.width, "num_hidden_layers": recipe.layers, "num_attention_heads": recipe.heads}
    fields |= {"predictor_type": recipe.predictor, "dropout": recipe.dropout}  # type: ignore[dict-item]
    return LCMModel(LCMConfig(**read_config(str(Path(recipe.prepared, CODEC_FOLDER))) | fields))


def _check_init(model: LCMModel, data: PreparedConcepts, recipe: Recipe) -> None:
    if model.predictor is None:
        raise InputError(f"{recipe.init} is only a codec: leave out --init, and a new predictor is trained")
    vectors, sentences = data[0]
    own = model.encode(sentences)
    if own.shape != vectors.shape or nn.functional.cosine_similarity(own, vectors).min() < MIN_AGREEMENT:
        raise InputError(f"{recipe.prepared} has another codec's vectors: prepare the text with {recipe.init}")


def _loss(model: LCMModel, embeddings: Tensor, attention_mask: Tensor, sentences: list[list[str]]) -> Tensor:
    """Processes average their gradients, so each counts by its share of the predictions."""
    weight = attention_mask[:, 1:].sum()
    share = weight / reduce(weight.clone(), "mean") if model.training else 1
    return share * model.loss(embeddings, attention_mask, sentences)


def _collate(passages: list[tuple[Tensor, list[str]]]) -> dict[str, Any]:
    vectors, sentences = zip(*passages, strict=True)
    return {**pad_concepts(vectors), "sentences": list(sentences)}
