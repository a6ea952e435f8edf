"""Runs methods on one task's cases. Each reply is kept on disk, so that a run can be stopped, resumed and extended."""

import hashlib
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm
from transformers import Cache, DynamicCache, PreTrainedModel

from longreach.common.errors import InputError
from longreach.data.cases import Case
from longreach.data.scores import score
from longreach.evals.grouping.methods import METHODS, Readers, View, view_of
from longreach.evals.grouping.tasks import Task
from longreach.grouping.prefix_cache import get_cache_metadata
from longreach.store.files import read_json, write_json
from longreach.train.grouped.batches import GREEDY, reply_log_probs

SECONDS_FILE = "first-token-seconds.json"

Record = dict[str, Any]


@dataclass(frozen=True)
class TaskRun:
    readers: Readers
    task: Task
    cases: list[Case]
    folder: Path

    def check_earlier_replies(self) -> None:
        """Of every method, since the report sets them all side by side."""
        keys = list(map(self._key, self.cases))
        for path in self.folder.glob("*.json"):
            records = [] if path.name == SECONDS_FILE else read_json(path)
            if any(record["key"] != key for record, key in zip(records, keys, strict=False)):
                raise InputError(f"{path} holds replies to other cases: give a new folder")

    @torch.no_grad()
    def measure(self, method: str) -> list[Record]:
        path = self.folder / f"{method}.json"
        records = read_json(path) if path.exists() else []
        records += [{} for _ in self.cases[len(records) :]]
        figures = {"nats"} if method == "drift" else self.task.figures
        lacking = [number for number in range(len(self.cases)) if not figures.issubset(records[number])]
        needs_stock = not self.task.has_true_reply and (method == "drift" or (self.task.by_loss and method != "stock"))
        stock = self.measure("stock") if needs_stock and lacking else []
        cache = DynamicCache(config=self._reader(method).config)  # cases on one document read it once
        for number in tqdm(lacking, desc=f"{self.folder.name} {method}", disable=None):
            case = self.cases[number]
            target = self._true_reply(case) if self.task.has_true_reply else None
            if target is None and stock:
                target = self._tensor(stock[number]["reply_ids"])
            if method == "drift" and target is not None:
                records[number] |= self._drift(case, target)
            else:
                records[number] |= self._reply(method, case, target, cache, figures - set(records[number]))
            write_json(path, [record for record in records if record])
        return records

    @torch.no_grad()
    def time_first_tokens(self, methods: list[str], count: int) -> None:
        """From the text, so tokenising and choosing count. Methods take turns, after a round to warm up."""
        seconds: dict[str, list[float]] = {method: [] for method in ("stock", *methods) if method != "drift"}
        for case in [self.cases[0], *self.cases[:count]]:
            for method, times in seconds.items():
                start = time.perf_counter()
                self._generate(method, view_of(replace(self.readers, retriever_vectors={}), method, case), 1).item()
                times.append(time.perf_counter() - start)
        write_json(self.folder / SECONDS_FILE, {method: times[1:] for method, times in seconds.items()})

    def _generate(self, method: str, view: View, tokens: int, cache: Cache | None = None) -> Tensor:
        options = GREEDY | {"attention_mask": torch.ones_like(view.ids), "max_new_tokens": tokens, "cache": cache}
        return self._reader(method).generate(view.ids, **view.settings, **options)[0, view.ids.shape[1] :]

    def _reply(self, method: str, case: Case, target: Tensor | None, cache: Cache, figures: set[str]) -> Record:
        """`target` is the reply whose loss is wanted. Stock may have yet to write it."""
        model, view = self._reader(method), view_of(self.readers, method, case)
        record: Record = {"key": self._key(case), "tokens": self.readers.ids(case).shape[1]}
        if "score" in figures or target is None:
            ids = self._generate(method, view, self.task.reply_tokens, cache)
            text = self.readers.tokenizer.decode(ids, skip_special_tokens=True)
            target = ids if target is None else target
            record |= {"score": score(text, case), "reply": text, "reply_ids": ids.tolist()}
        if "loss" in figures:
            log_probs = reply_log_probs(model, view.ids[0], target, **view.settings)
            record["loss"] = nn.functional.nll_loss(log_probs, target).item()
        contents = get_cache_metadata(cache)
        plan = model.group(view.ids, **view.settings, known_vectors=contents and contents.layout.embedding_cache)
        record |= {"positions": plan.ids.shape[1], "dropped": max(record["tokens"] - int((~plan.folded).sum()), 0)}
        return record | {"is_late": 2 * case.document.find(case.evidence) > len(case.document)}

    def _true_reply(self, case: Case) -> Tensor:
        ids = self.readers.tokenizer.encode(case.evidence.strip(), add_special_tokens=False)
        return self._tensor(ids[: self.task.reply_tokens])

    def _drift(self, case: Case, target: Tensor) -> Record:
        """The KL from stock to the ungrouped model, over stock's reply."""
        view, models = view_of(self.readers, "drift", case), (self.readers.model, self.readers.stock)
        ours, theirs = (reply_log_probs(model, view.ids[0], target, **view.settings) for model in models)
        nats = nn.functional.kl_div(ours, theirs, reduction="sum", log_target=True).item()
        return {"key": self._key(case), "nats": nats, "reply_tokens": len(target)}

    def _reader(self, method: str) -> PreTrainedModel:
        return getattr(self.readers, METHODS[method.partition("@")[0]].reader)

    def _key(self, case: Case) -> str:
        return hashlib.sha256(repr((case, self.task.reply_tokens)).encode()).hexdigest()[:16]

    def _tensor(self, ids: list[int]) -> Tensor:
        return torch.tensor(ids, device=self.readers.model.device)
