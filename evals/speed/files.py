"""Times the commands that write folders, without their start-up, beside the least that each must do."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from longreach.convert.export import export
from longreach.convert.grouped import convert_grouped, load_grouped
from longreach.convert.walsh import convert_walsh
from longreach.convert.walsh.layouts import LAYOUTS
from longreach.data.cases import read_cases
from longreach.evals.speed.race import Figures, race
from longreach.store.checkpoints import model_folder
from longreach.store.families import BACKBONES
from longreach.store.loading import read_config
from longreach.train.grouped.prepare import Preparation, prepare

Write = Callable[[Path], object]  # fills a new folder

CONVERTERS: dict[str, Callable[[str, Path], object]] = dict.fromkeys(BACKBONES, convert_grouped)
CONVERTERS |= dict.fromkeys(LAYOUTS, partial(convert_walsh, fixed={}, score=False))


@dataclass(frozen=True)
class FilesBench:
    """Each `time_` method gives rows of the report."""

    scratch: Path
    rounds: int

    def time_folders(self, source: str) -> dict[str, Figures]:
        """Converts a model that needs it, and exports the result. Anything else is only exported."""
        result, rows = self.scratch / "result", {}
        copy = partial(shutil.copytree, result)
        if convert := CONVERTERS.get(read_config(model_folder(source)).get("model_type", "")):
            convert(source, result)
            rows["convert, beside copying"] = self._race(partial(convert, source), copy)
            source = str(result)
        else:
            export(source, result)
        return rows | {"export, beside copying": self._race(partial(export, source), copy)}

    def time_prepare(self, plan: Preparation) -> dict[str, Figures]:
        model, tokenizer = load_grouped(plan.model)
        texts = [
            " ".join([case.document, *(turn["content"] for turn in case.messages), case.response])
            for case in read_cases(plan.data, plan.split, plan.columns)
        ]
        ours = partial(prepare, plan, model, tokenizer, resume=False)
        return {"prepare, beside tokenising": self._race(ours, lambda _: tokenizer(texts, verbose=False))}

    def _race(self, ours: Write, rival: Write) -> Figures:
        out = self.scratch / "out"
        reset = partial(shutil.rmtree, out, ignore_errors=True)
        return race(partial(ours, out), partial(rival, out), self.rounds, torch.device("cpu"), reset)
