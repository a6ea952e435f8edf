"""The ways of reading a case that are set side by side: grouping, and its baselines at the same number of positions."""

import hashlib
import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import bm25s
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from longreach.common.choices import NAMED_RATIOS
from longreach.data.cases import Case
from longreach.data.library import split_sentences
from longreach.grouping.plan import NO_TOKEN
from longreach.grouping.retrieval.sentence_encoder import KnownVectors, SentenceEncoder
from longreach.store.tensor_files import tensor_digest

UNREAD_FIELDS = ("_name_or_path", "transformers_version", "provenance", "group_base_model", "format_version")

Ratio = float | str


class View(NamedTuple):
    """What goes to `generate`. No model is told where the request is."""

    ids: Tensor  # [1, N]
    ratio: Ratio = 1
    focus: bool | None = None  # or as the model's config says

    @property
    def settings(self) -> dict[str, Any]:
        return {"group_ratio": self.ratio, "group_focus": self.focus}


@dataclass(frozen=True)
class Readers:
    tokenizer: PreTrainedTokenizerBase
    model: PreTrainedModel
    stock: PreTrainedModel  # what `model` was trained from, or `model` itself
    original: PreTrainedModel | None = None
    retriever: SentenceEncoder | None = None
    model_vectors: KnownVectors = field(default_factory=dict)
    retriever_vectors: KnownVectors = field(default_factory=dict)

    def digests(self) -> dict[str, str]:
        """For each model, of all that decides its replies."""
        models = {name: model for name in ("model", "stock", "original") if (model := getattr(self, name))}
        by_model = {model: self._digest(model) for model in set(models.values())}
        digests = {name: by_model[model] for name, model in models.items()}
        return digests | ({"retriever": tensor_digest(self.retriever.state_dict().items())} if self.retriever else {})

    def _digest(self, model: PreTrainedModel) -> str:
        fields = model.config.to_dict() | model.generation_config.to_diff_dict()
        settings = {name: value for name, value in fields.items() if name not in UNREAD_FIELDS}
        facts = [settings, self.tokenizer.chat_template, tensor_digest(model.state_dict().items())]
        return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()

    def ids(self, case: Case, document: str | None = None) -> Tensor:
        return case.prompt(self.tokenizer, document).input_ids.to(self.model.device)

    def plain(self, case: Case, document: str | None = None) -> View:
        return View(self.ids(case, document))

    def grouped(self, case: Case, ratio: Ratio) -> View:
        return View(self.ids(case), ratio)

    def unfocused(self, case: Case, ratio: Ratio) -> View:
        return View(self.ids(case), ratio, focus=False)

    def dropped(self, case: Case, ratio: Ratio) -> View:
        """Our selection alone, without its groups."""
        ids = self.stock.group(self.ids(case), group_ratio=ratio, group_policy="relevance").ids
        return View(ids[ids != NO_TOKEN][None])

    def room(self, case: Case, ratio: Ratio) -> int:
        """The positions that grouping may spend on the document."""
        ids = self.ids(case)
        if isinstance(ratio, str):
            budget = self.model.group(ids, group_ratio=ratio).ids.shape[1]
        else:
            budget = math.ceil(ids.shape[1] / ratio)
        return max(budget - self.ids(case, ".").shape[1], 0)

    def truncated(self, case: Case, ratio: Ratio) -> View:
        spans = self.tokenizer(case.document, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        stop = max((stop for _, stop in spans.offset_mapping[: self.room(case, ratio)]), default=0)
        return self.plain(case, case.document[:stop])

    def sparse(self, case: Case, ratio: Ratio) -> View:
        """Tokens at even steps, such as every other one."""
        ids = self.tokenizer.encode(case.document, add_special_tokens=False, verbose=False)
        room = min(self.room(case, ratio), len(ids))
        return self.plain(case, self.tokenizer.decode([ids[number * len(ids) // room] for number in range(room)]))

    def bm25(self, case: Case, ratio: Ratio) -> View:
        return self.plain(case, bm25_sentences(case, self.tokenizer, self.room(case, ratio)))

    def retrieval(self, case: Case, ratio: Ratio) -> View:
        assert self.retriever is not None
        sentences = split_sentences(case.document)
        cosines = self.retriever(case.request, sentences, self.retriever_vectors).tolist()
        return self.plain(case, _best_sentences(sentences, cosines, self.tokenizer, self.room(case, ratio)))


def bm25_sentences(case: Case, tokenizer: PreTrainedTokenizerBase, room: int) -> str:
    sentences = split_sentences(case.document)
    words = bm25s.tokenize(sentences, show_progress=False)
    if not any(words.ids):
        return ""
    index = bm25s.BM25()
    index.index(words, show_progress=False)
    scores = index.get_scores(bm25s.tokenize(case.request, return_ids=False, show_progress=False)[0] or [""])
    return _best_sentences(sentences, scores.tolist(), tokenizer, room)


def _best_sentences(sentences: list[str], scores: list[float], tokenizer: PreTrainedTokenizerBase, room: int) -> str:
    """Those that fit in `room` tokens, in their order."""
    encoded, chosen = tokenizer([f" {sentence}" for sentence in sentences], add_special_tokens=False).input_ids, []
    for number in sorted(range(len(sentences)), key=lambda number: -scores[number]):
        if (length := len(encoded[number])) <= room:
            chosen.append(number)
            room -= length
    return " ".join(sentences[number] for number in sorted(chosen))


class Method(NamedTuple):
    reader: str  # the field of `Readers`
    view: Callable[[Readers, Case, Ratio], View]


METHODS = {
    "stock": Method("stock", lambda readers, case, _: readers.plain(case)),
    "none": Method("stock", lambda readers, case, _: readers.plain(case, "")),
    "evidence": Method("stock", lambda readers, case, _: readers.plain(case, case.evidence or None)),
    "drift": Method("model", lambda readers, case, _: readers.plain(case)),
    "grouped": Method("model", Readers.grouped),
    "unfocused": Method("model", Readers.unfocused),
    "untrained": Method("stock", Readers.grouped),
    "original": Method("original", Readers.grouped),
    "dropped": Method("stock", Readers.dropped),
    "ablated": Method("model", Readers.dropped),
    "truncated": Method("stock", Readers.truncated),
    "sparse": Method("stock", Readers.sparse),
    "bm25": Method("stock", Readers.bm25),
    "retrieval": Method("stock", Readers.retrieval),
}


def view_of(readers: Readers, method: str, case: Case) -> View:
    """A method is written as NAME or NAME@RATIO."""
    name, _, ratio = method.partition("@")
    ratio = ratio or "auto"
    return METHODS[name].view(readers, case, ratio if ratio in NAMED_RATIOS else float(ratio))
