"""Turns rows of data into ids for training a grouped model, with what the ungrouped model predicts for them."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from operator import itemgetter
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import torch
from tqdm import tqdm
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from longreach.common.errors import InputError
from longreach.data.cases import Case, check_columns, row_case
from longreach.data.chat import ChatPrompt, conversation_prompts, reply_ids
from longreach.data.library import Library
from longreach.data.rows import read_rows
from longreach.store.checkpoints import model_folder
from longreach.store.files import write_text
from longreach.store.tensor_files import weights_digest
from longreach.train.grouped.exercises import build_exercises
from longreach.train.grouped.shards import Example, shard_path, shard_summary, write_shard
from longreach.train.grouped.teacher import Lesson, teach
from longreach.train.prepared import is_prepared, write_metadata
from longreach.train.run_folder import Run, open_run

SHARD_EXAMPLES = 512
ENCODING_THREADS = 2
PREVIEWS = 20


@dataclass(frozen=True)
class Preparation:
    """All that decides the prepared data. `longreach prepare grouped --help` explains each field."""

    model: str
    data: list[str]
    split: str
    columns: dict[str, str]
    limit: int | None
    exercises: int
    max_tokens: int
    reply_tokens: int
    teacher: bool
    seed: int


def vocabulary_digest(tokenizer: PreTrainedTokenizerBase) -> str:
    """Prepared ids suit only a model with the same vocabulary and chat template."""
    facts = [sorted(tokenizer.get_vocab().items(), key=itemgetter(0)), tokenizer.chat_template]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


def prepare(
    plan: Preparation, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, out: Path, resume: bool
) -> dict[str, Any]:
    """Returns the metadata. Every row is checked before the teacher reads the first."""
    with open_run(plan, out, resume) as run:
        return _prepare(plan, model, tokenizer, run)


def _prepare(plan: Preparation, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, run: Run) -> dict[str, Any]:
    out = run.out
    counts: Counter[str] = Counter()
    cases, window = _read_cases(plan, tokenizer, counts), model.config.context_window
    lessons = list(_tokenize(cases, plan, tokenizer, window, counts))
    if not lessons:
        raise InputError(f"no example is left to train on: {dict(counts)}")
    Random(plan.seed).shuffle(lessons)

    # Shards that were written before must be of these very examples.
    ids = (part.numpy().tobytes() for example, *_ in lessons for part in (example.prompt_ids, example.reply_ids))
    digest = hashlib.sha256(b"".join(ids)).hexdigest()
    if plan.teacher:
        run.note_input("model", weights_digest(model_folder(plan.model)))
    run.save_settings()
    if not (digest_file := out / "examples.sha256").exists():
        write_text(digest_file, digest)
    if digest_file.read_text() != digest:
        raise InputError(f"the data has changed since {out} was begun: give a new folder")

    sizes = []
    with tqdm(total=len(lessons), desc="preparing", unit="example", disable=None) as progress:
        for number, start in enumerate(range(0, len(lessons), SHARD_EXAMPLES)):
            shard, path = lessons[start : start + SHARD_EXAMPLES], shard_path(out, number)
            if not path.exists():
                examples, shard_counts = teach(shard, model, tokenizer, plan.reply_tokens, progress)
                if number == 0:
                    write_text(out / "preview.txt", _preview(examples[:PREVIEWS], tokenizer))
                write_shard(examples, path, shard_counts)
            size, saved_counts = shard_summary(path)
            sizes.append(size)
            counts.update(saved_counts)
            progress.update(start + len(shard) - progress.n)
    metadata = {"examples": sum(sizes), "shard_examples": sizes, "counts": dict(counts)}
    if not is_prepared(out):
        write_metadata(out, "grouped", metadata | {"vocabulary": vocabulary_digest(tokenizer)})
    return metadata


def _read_cases(plan: Preparation, tokenizer: PreTrainedTokenizerBase, counts: Counter[str]) -> Iterator[Case]:
    material: list[Case] = []
    found: set[str] = set()

    def as_they_are(source: str) -> Iterator[Case]:
        for row in read_rows(source, plan.split):
            case = row_case(row, plan.columns)
            found.update(row.values)
            if plan.exercises and case.document and (case.answers or not case.messages):
                material.append(case)
            elif not case.messages:
                raise InputError(f"{row.place}: no instruction and no messages. Plain text needs --exercises")
            elif not (case.response or case.tool_calls or plan.teacher):
                raise InputError(f"{row.place}: no response, and no teacher to write one")
            else:
                yield case

    for source in plan.data:
        for case in islice(as_they_are(source), plan.limit):
            counts["rows"] += 1
            yield case
    check_columns(plan.columns, found)
    counts["rows for exercises"], counts["exercises"] = len(material), plan.exercises
    yield from build_exercises(Library(material, tokenizer), plan.exercises, plan.seed)


def _tokenize(
    cases: Iterator[Case], plan: Preparation, tokenizer: PreTrainedTokenizerBase, window: int, counts: Counter[str]
) -> Iterator[Lesson]:
    for case, (ids, request_mask), reply in _in_batches(cases, tokenizer):
        is_taught = plan.teacher and not case.is_exact
        is_guided = is_taught and case.is_question and bool(case.answers)
        teacher_ids = case.prompt(tokenizer, case.evidence).input_ids if is_guided else ids
        if ids.shape[1] > plan.max_tokens:
            counts["dropped: the prompt is over --max-tokens"] += 1
        elif is_taught and teacher_ids.shape[1] + min(len(reply), plan.reply_tokens) > window:
            counts["dropped: the teacher's window is too short"] += 1
        elif not (is_taught or len(reply)):
            counts["dropped: the exercise needs a teacher"] += 1
        else:
            counts["cut: the response is over --reply-tokens"] += len(reply) > plan.reply_tokens
            kept = torch.from_numpy(np.array(reply[: plan.reply_tokens], np.int64))
            example = Example(ids[0], request_mask[0], kept)
            yield Lesson(example, teacher_ids[0] if is_taught else None, case.answers if is_guided else [])


def _in_batches(
    cases: Iterator[Case], tokenizer: PreTrainedTokenizerBase
) -> Iterator[tuple[Case, ChatPrompt, list[int]]]:
    """Each case with its prompt and its response's ids. Rust encodes one batch while Python builds the next."""

    def encode(batch: list[Case]) -> Iterator[tuple[Case, ChatPrompt, list[int]]]:
        conversations = [case.conversation() for case in batch]
        replies = reply_ids(tokenizer, conversations, [case.reply() for case in batch])
        return zip(batch, conversation_prompts(tokenizer, conversations), replies, strict=True)

    tokenizer("")  # a first call turns off any saved truncation and padding, which threads must not do at once
    remaining, pending = iter(tqdm(cases, desc="tokenising", unit="row", disable=None)), []
    with ThreadPoolExecutor(ENCODING_THREADS) as pool:
        while batch := list(islice(remaining, SHARD_EXAMPLES)):
            pending.append(pool.submit(encode, batch))
            if len(pending) > ENCODING_THREADS:
                yield from pending.pop(0).result()
        for encoded in pending:
            yield from encoded.result()


def _preview(examples: list[Example], tokenizer: PreTrainedTokenizerBase) -> str:
    return "".join(
        f"===== Example {number}: the prompt\n{tokenizer.decode(example.prompt_ids)}\n"
        f"===== The reply, {'with' if example.top_ids.numel() else 'without'} a teacher\n"
        f"{tokenizer.decode(example.reply_ids)}\n\n"
        for number, example in enumerate(examples, start=1)
    )
