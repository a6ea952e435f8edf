"""Has the ungrouped model write or read each reply, and keeps its likeliest tokens at each step."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from longreach.data.scores import contains_answer
from longreach.train.grouped.batches import batches_by_length, end_ids, greedy_replies, reply_log_probs
from longreach.train.grouped.shards import Example

TOP_TOKENS = 32
ANSWER_TOKENS = 32  # for each thing asked; after that a small model rambles


class Lesson(NamedTuple):
    example: Example
    teacher_ids: Tensor | None  # the prompt that the teacher reads, if it has a part in this example
    answers: list[list[str]]  # that the reply which it writes must have


@torch.no_grad()
def teach(
    lessons: list[Lesson], model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, reply_tokens: int, progress: tqdm
) -> tuple[list[Example], Counter[str]]:
    """The examples in their order, and counts of those that were dropped or cut."""
    examples, counts = {index: lesson.example for index, lesson in enumerate(lessons)}, Counter[str]()
    prompts = {index: ids.to(model.device) for index, (_, ids, _) in enumerate(lessons) if ids is not None}
    ends = end_ids(model)

    def in_batches(indices: list[int]) -> Iterator[list[int]]:
        for rows in batches_by_length([len(prompts[index]) for index in indices]):
            yield [indices[row] for row in rows]
            progress.update(len(rows))

    def keep(index: int, reply: Tensor, log_probs: Tensor) -> None:
        top = log_probs.topk(min(TOP_TOKENS, log_probs.shape[1]))
        examples[index] = examples[index]._replace(reply_ids=reply, top_ids=top.indices, top_log_probs=top.values)

    unwritten = [index for index in prompts if not len(examples[index].reply_ids)]
    for index in sorted(set(prompts) - set(unwritten)):
        reply = examples[index].reply_ids.to(model.device)
        keep(index, reply, reply_log_probs(model, prompts[index], reply, group_ratio=1))
        progress.update()
    for asked in sorted({len(lessons[index].answers) for index in unwritten}):
        for batch in in_batches([index for index in unwritten if len(lessons[index].answers) == asked]):
            most = min(reply_tokens, ANSWER_TOKENS * asked or reply_tokens)
            replies = greedy_replies(model, [prompts[index] for index in batch], most)
            for index, (reply, log_probs) in zip(batch, replies, strict=True):
                if all(contains_answer(tokenizer.decode(reply), forms) for forms in lessons[index].answers):
                    counts["cut: the teacher's reply had not ended"] += int(reply[-1]) not in ends
                    keep(index, reply, log_probs)
                else:
                    counts["dropped: the teacher's answer is wrong"] += 1
                    del examples[index]
    return list(examples.values()), counts
