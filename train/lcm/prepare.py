"""Splits a corpus into sentences, and embeds them in batches, from the last of which a killed run goes on."""

from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
from tqdm import tqdm, trange

from longreach.modeling_lcm import END_OF_TEXT, LCMModel
from longreach.store.files import whole_file, writing
from longreach.store.tensor_files import tensor_digest
from longreach.train.lcm.concepts import CODEC_FOLDER, DATA_FILES, map_file
from longreach.train.prepared import is_prepared, write_metadata
from longreach.train.run_folder import Run

SENTENCES_AT_ONCE = 4096


@dataclass(frozen=True)
class Preparation:
    """All that decides the result. `longreach prepare lcm --help` explains each field."""

    codec: str
    data: list[str]
    split: str
    column: str
    splitter: str | None
    language: str | None
    max_concepts: int


def prepare_concepts(model: LCMModel, documents: list[str], run: Run) -> dict[str, int]:
    run.note_corpus(documents)
    run.note_input("codec", tensor_digest(model.codec.state_dict().items()))
    vectors_path, text_path, starts_path, passages_path = (run.out / name for name in DATA_FILES)
    model.encode(model.split_into_concepts("A splitter or codec that cannot be had fails before anything is written."))
    run.save_settings()
    if not passages_path.exists():
        with writing(text_path):
            starts, passages = _split(model, documents, run.recipe.max_concepts, text_path)
        for path, values in ((starts_path, starts), (passages_path, passages)):
            with whole_file(path) as partial, partial.open("wb") as file:
                np.save(file, values)
    starts = map_file(starts_path)
    counts = {"documents": len(documents), "passages": len(map_file(passages_path)), "sentences": len(starts) - 1}
    if not is_prepared(run.out):
        with writing(run.out):
            _embed(model, map_file(text_path), starts, vectors_path)
            model.save_pretrained(run.out / CODEC_FOLDER)
        write_metadata(run.out, "lcm", counts)
    return counts


def _split(model: LCMModel, documents: list[str], max_concepts: int, text_path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Writes the sentences, and gives where each starts, and each passage's first and last.

    A longer document becomes several passages. Each starts with the last one's end, so no step is lost.
    """
    lengths, passages = [0], []
    with text_path.open("wb") as text:
        for document in tqdm(documents, desc="splitting", unit="document", disable=None):
            first = len(lengths) - 1
            lengths += [text.write(part.encode()) for part in (*model.split_into_concepts(document), END_OF_TEXT)]
            starts = range(first, len(lengths) - 2, max_concepts - 1)
            passages += [(start, min(start + max_concepts, len(lengths) - 1)) for start in starts]
    return np.cumsum(lengths), np.array(passages)


def _embed(model: LCMModel, text: np.ndarray, starts: np.ndarray, vectors_path: Path) -> None:
    batch_bytes = SENTENCES_AT_ONCE * model.config.concept_size * np.half().nbytes
    with vectors_path.open("ab") as vectors:
        whole_batches = vectors.tell() // batch_bytes
        vectors.truncate(whole_batches * batch_bytes)
        rows = whole_batches * SENTENCES_AT_ONCE, len(starts) - 1, SENTENCES_AT_ONCE
        for row in trange(*rows, desc="embedding", unit="batch", disable=None):
            spans = pairwise(starts[row : row + SENTENCES_AT_ONCE + 1])
            sentences = [text[start:stop].tobytes().decode() for start, stop in spans]
            vectors.write(model.encode(sentences).half().cpu().numpy().tobytes())
