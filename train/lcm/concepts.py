"""A corpus as concepts on disk: embedded once, and read memory-mapped.

The folder holds the codec, and flat files: float16 vectors, UTF-8 text, and where each sentence and passage starts.
"""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from longreach.common.errors import InputError
from longreach.store.files import reading
from longreach.train.prepared import read_metadata

CODEC_FOLDER = "codec"
DATA_FILES = ("vectors.bin", "text.bin", "text_starts.npy", "passages.npy")


def pad_concepts(rows: Sequence[Tensor]) -> dict[str, Tensor]:
    """Documents of any lengths, as the model's arguments."""
    return {
        "embeddings": pad_sequence(list(rows), batch_first=True),
        "attention_mask": pad_sequence([torch.ones(len(row)) for row in rows], batch_first=True),
    }


def map_file(path: Path) -> np.ndarray:
    with reading(path):
        return np.load(path, "r") if path.suffix == ".npy" else np.memmap(path, mode="r")


class PreparedConcepts(torch.utils.data.Dataset[tuple[Tensor, list[str]]]):
    def __init__(self, folder: Path, concept_size: int) -> None:
        sentences = read_metadata(folder, "lcm")["sentences"]
        vectors, self.text, self.text_starts, self.passages = (map_file(folder / name) for name in DATA_FILES)
        if len(vectors) != (size := sentences * concept_size * np.half().nbytes):
            width = f"{concept_size * len(vectors) / size:g}"
            cause = f"has vectors of width {width}, but its codec {concept_size}"
            raise InputError(f"{folder / 'vectors.bin'} is cut short, or {cause}")
        if len(self.text) != self.text_starts[-1]:
            raise InputError(f"{folder / 'text.bin'} is damaged or cut short: it needs {self.text_starts[-1]:,} bytes")
        self.vectors = vectors.view(np.half).reshape(sentences, -1)

    def __len__(self) -> int:
        return len(self.passages)

    def __getitem__(self, index: int) -> tuple[Tensor, list[str]]:
        start, stop = self.passages[index]
        spans = (self.text_starts[row : row + 2] for row in range(start, stop))
        sentences = [self.text[first:last].tobytes().decode() for first, last in spans]
        return torch.from_numpy(self.vectors[start:stop].astype(np.float32)), sentences

    def sample(self, most: int) -> Tensor:
        """Vectors from all over the corpus."""
        return torch.from_numpy(self.vectors[:: math.ceil(len(self.vectors) / most)].astype(np.float32))
