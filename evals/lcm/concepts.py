"""Scores predictions of each next sentence of some stories, by the metrics of the Large Concept Model paper.

T sentences in a story, D concept width.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from random import Random
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from longreach.common.errors import InputError
from longreach.data.scores import estimate, is_mostly_copied, rouge_l
from longreach.evals.lcm.judge import Judge
from longreach.modeling_lcm import END_OF_TEXT, LCMModel

MAX_STORY_SENTENCES = 64
MAX_SENTENCE_TOKENS = 40
SAMPLES = 8
OPENING_SENTENCES, CONTINUED_SENTENCES = 2, 8

Story = list[str]


class Predictions(NamedTuple):
    vectors: Tensor  # [T, D]: for the sentence after each of a context's
    sentences: list[str]


class Contender(NamedTuple):
    space: LCMModel  # whose codec the distances are measured with
    predict: Callable[[Story], Predictions]
    is_shuffled: bool = False  # it reads another story, up to the same place


def split_stories(model: LCMModel, documents: list[str]) -> list[Story]:
    """In order of length, so that the next story can stand in for each."""
    stories = [model.split_into_concepts(document)[:MAX_STORY_SENTENCES] for document in documents]
    if len(stories := [story for story in stories if len(story) > 2]) < 2:
        raise InputError("the data needs two documents of three sentences or more")
    return sorted(stories, key=len)


def concept_methods(models: dict[str, LCMModel], with_controls: bool) -> dict[str, Contender]:
    def predict(model: LCMModel, context: Story) -> Predictions:
        do_sample = model.predictor is not None and model.predictor.is_scored_by_sampling
        vectors = model(model.encode(context)[None], do_sample=do_sample)[0]
        return Predictions(vectors, model.decode(vectors))

    methods, first = {}, next(iter(models.values()))
    for name, model in models.items():
        methods[name] = Contender(model, partial(predict, model))
        if with_controls:
            methods[f"{name}, shuffled"] = methods[name]._replace(is_shuffled=True)
    return methods | {"repeat the last": Contender(first, lambda context: Predictions(first.encode(context), context))}


def token_method(space: LCMModel, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> Contender:
    """The first sentence of its greedy continuation."""

    def predict(context: Story) -> Predictions:
        texts = [tokenizer.eos_token + " ".join(context[:stop]) for stop in range(1, len(context) + 1)]
        batch = tokenizer(texts, padding=True, padding_side="left", return_tensors="pt").to(model.device)
        written = model.generate(**batch, max_new_tokens=MAX_SENTENCE_TOKENS, do_sample=False)
        texts = tokenizer.batch_decode(written[:, batch.input_ids.shape[1] :], skip_special_tokens=True)
        sentences = [[*space.split_into_concepts(text), END_OF_TEXT][0] for text in texts]
        return Predictions(space.encode(sentences), sentences)

    return Contender(space, predict)


@torch.no_grad()
def measure_predictions(
    methods: dict[str, Contender], stories: list[Story], judge: Judge, cases: int
) -> dict[str, Any]:
    """Every place in every story, of which the judge reads `cases`. Intervals resample the stories."""
    torch.manual_seed(0)
    places = [(number, place) for number, story in enumerate(stories) for place in range(len(story) - 1)]
    judged = Random(0).sample(places, min(cases, len(places)))
    scores: dict[str, dict[str, list[list[float]]]] = {name: defaultdict(list) for name in methods}
    samples = {}
    for number, story in enumerate(tqdm(stories, desc="scoring", unit="story", disable=None)):
        other = stories[number + 1] if number + 1 < len(stories) else stories[-2] * len(story)
        written, fits, gains = {}, defaultdict(list), defaultdict(list)
        for name, (space, predict, is_shuffled) in methods.items():
            predictions = predict((other if is_shuffled else story)[: len(story) - 1])
            written[name] = ["" if sentence == END_OF_TEXT else sentence for sentence in predictions.sentences]
            for metric, values in _vector_scores(space, story, predictions).items():
                scores[name][metric].append(values.tolist())
            scores[name]["rouge_l"].append(list(map(rouge_l, written[name], story[1:])))

        for place in (place for judged_number, place in judged if judged_number == number):
            sentences = {name: written[name][place] for name in methods}
            contexts = [" ".join(text[: place + 1]) for text in (story, other, [])]
            losses = zip(*(judge.losses(context, list(sentences.values())) for context in contexts), strict=True)
            for (name, sentence), (own, elsewhere, alone) in zip(sentences.items(), losses, strict=True):
                is_new = bool(sentence.strip()) and not is_mostly_copied(sentence, story[: place + 1])
                fits[name].append(float(is_new and own < elsewhere))
                gains[name].append(alone - own)
            samples[number, place] = {"context": contexts[0], "truth": story[place + 1], **sentences}
        for name in methods:
            scores[name]["mutual_information"].append(gains[name])
            scores[name]["fits_own_story"].append(fits[name])

    figures = {
        name: {
            metric: estimate(np.divide, list(map(sum, rows)), list(map(len, rows))) for metric, rows in table.items()
        }
        for name, table in scores.items()
    }
    counts = {"stories": len(stories), "places": len(places), "judged": len(judged)}
    return counts | {"methods": figures, "samples": [samples[case] for case in judged[:SAMPLES]]}


def measure_continuations(model: LCMModel, stories: list[Story]) -> dict[str, dict[str, float | None]]:
    """Of each story's opening. A continuation repeats itself if a sentence of it is mostly copied from earlier ones."""
    repeats, lengths = [], []
    for story in tqdm(stories, desc="continuing", unit="story", disable=None):
        opening = " ".join(story[:OPENING_SENTENCES])
        written = model.split_into_concepts(model.generate(opening, CONTINUED_SENTENCES).removeprefix(opening))
        said = story[:OPENING_SENTENCES] + written
        repeats.append(
            any(is_mostly_copied(said[place], said[:place]) for place in range(OPENING_SENTENCES, len(said)))
        )
        lengths.append(len(written))
    return {"repeats_itself": estimate(np.positive, repeats), "continued_sentences": estimate(np.positive, lengths)}


def _vector_scores(space: LCMModel, story: Story, predictions: Predictions) -> dict[str, Tensor]:
    concepts, (vectors, sentences) = space.encode(story), predictions
    again = space.encode([[*space.split_to_fit(sentence), ""][0] for sentence in sentences])
    distances = torch.cdist(vectors, concepts[1:]) ** 2  # to the truth on the diagonal, and to later sentences above
    farther = (distances > distances.diagonal()[:, None]).triu(1).sum(1)

    def nearest_in_context(candidates: Tensor) -> Tensor:
        return (nn.functional.normalize(candidates) @ nn.functional.normalize(concepts[:-1]).T).tril().amax(1)

    return {
        "l2": distances.diagonal(),
        "round_trip_l2": (again - concepts[1:]).square().sum(1),
        "contrastive_accuracy": farther[:-1] / torch.arange(len(vectors) - 1, 0, -1, device=farther.device),
        # Over the story's mean, since one truth may be unlike all of its context.
        "paraphrasing": nearest_in_context(vectors) / nearest_in_context(concepts[1:]).mean().clamp(min=1e-3),
    }
