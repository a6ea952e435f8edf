"""Prepared data on disk: shards of safetensors, and a metadata file that is written last.

N prompt tokens, R reply tokens, K of the teacher's likeliest tokens.
"""

import json
from bisect import bisect_right
from collections import Counter
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from longreach.store.files import check_file, reading, whole_file
from longreach.train.prepared import read_metadata


class Example(NamedTuple):
    prompt_ids: Tensor  # [N]
    request_mask: Tensor  # [N]
    reply_ids: Tensor  # [R]
    top_ids: Tensor = torch.zeros(0, 0, dtype=torch.long)  # [R, K], or empty without a teacher
    top_log_probs: Tensor = torch.zeros(0, 0)  # likewise


# A shard holds each of these flat, for all its examples in a row, since a tensor apiece is slow to write.
STORED = {
    "prompt_ids": torch.int32,
    "request_mask": torch.bool,
    "reply_ids": torch.int32,
    "top_ids": torch.int32,
    "top_log_probs": torch.float16,
}


def shard_path(folder: Path, number: int) -> Path:
    return folder / f"shard-{number:05}.safetensors"


def write_shard(examples: list[Example], path: Path, counts: Counter[str]) -> None:
    """`counts` is what the teacher dropped or cut, which a resumed run must still report."""
    tensors = {}
    for name, dtype in STORED.items():
        parts = [getattr(example, name) for example in examples]
        tensors[f"{name}.starts"] = torch.tensor([0, *accumulate(part.numel() for part in parts)])
        tensors[name] = torch.cat(
            [torch.zeros(0, dtype=dtype), *(part.cpu().flatten() for part in parts if part.numel())]
        ).to(dtype)
    with whole_file(path) as partial:
        save_file(tensors, partial, {"counts": json.dumps(counts)})


def shard_summary(path: Path) -> tuple[int, dict[str, int]]:
    """Its number of examples, and its counts."""
    with reading(path), safe_open(path, "pt") as file:
        return len(file.get_tensor("prompt_ids.starts")) - 1, json.loads(file.metadata()["counts"])


class PreparedData(torch.utils.data.Dataset[Example]):
    """Reads each example from its shard when it is asked for."""

    def __init__(self, folder: Path) -> None:
        self.metadata = read_metadata(folder, "grouped")
        self.shard_starts = [0, *accumulate(self.metadata["shard_examples"])]
        self.paths = [shard_path(folder, number) for number in range(len(self.shard_starts) - 1)]
        for path in self.paths:
            check_file(path)

    def __len__(self) -> int:
        return self.metadata["examples"]

    def __getitem__(self, index: int) -> Example:
        if not 0 <= index < len(self):
            raise IndexError(index)
        shard = bisect_right(self.shard_starts, index) - 1
        number = index - self.shard_starts[shard]
        path, used = self.paths[shard], {torch.int32: torch.int64, torch.float16: torch.float32}
        with reading(path), safe_open(path, "pt") as file:
            parts = {}
            for name, dtype in STORED.items():
                start, stop = file.get_tensor(f"{name}.starts")[number : number + 2].tolist()
                parts[name] = file.get_tensor(name)[start:stop].to(used.get(dtype, dtype), copy=True)
        steps = len(parts["reply_ids"])
        parts |= {name: parts[name].view(steps, len(parts[name]) // steps) for name in ("top_ids", "top_log_probs")}
        return Example(**parts)
