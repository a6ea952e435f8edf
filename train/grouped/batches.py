"""Writes and scores replies to prompts of unequal length, through `generate` and `forward`.

N prompt tokens, R reply tokens, V vocabulary.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

BATCH_POSITIONS = 12_000
MAX_BATCH_ROWS = 32
MAX_LENGTH_SPREAD = 1.25
# The model's likeliest token, whatever its generation config says.
GREEDY = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0}


class Reply(NamedTuple):
    ids: Tensor  # [R], with the token that ends it
    log_probs: Tensor  # [R, V]


def end_ids(model: PreTrainedModel) -> list[int]:
    """The tokens that end a reply."""
    ends = model.generation_config.eos_token_id
    return [ends] if isinstance(ends, int) else list(ends or [])


def batches_by_length(lengths: Sequence[int]) -> Iterator[list[int]]:
    """Indices of rows of like length, so that little is padding."""
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        is_full = len(batch) == MAX_BATCH_ROWS or lengths[index] * (len(batch) + 1) > BATCH_POSITIONS
        if batch and (is_full or lengths[index] > MAX_LENGTH_SPREAD * lengths[batch[0]]):
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch


def greedy_replies(model: PreTrainedModel, prompts: Sequence[Tensor], max_new_tokens: int) -> Iterator[Reply]:
    """The ungrouped model's replies to prompts [N], as one batch."""
    ids, mask = (
        pad_sequence(list(rows), batch_first=True, padding_side="left")
        for rows in (prompts, map(torch.ones_like, prompts))
    )
    options = GREEDY | {"max_new_tokens": max_new_tokens, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(ids, attention_mask=mask, group_ratio=1, **options)
    ends = ids.new_tensor(end_ids(model))
    for row, reply in enumerate(output.sequences[:, ids.shape[1] :]):
        length = 1 + int((torch.isin(reply[:-1], ends).cumsum(0) == 0).sum())
        logits = torch.stack([step[row] for step in output.logits[:length]])
        yield Reply(reply[:length], logits.float().log_softmax(-1))


def reply_log_probs(
    model: PreTrainedModel, prompt: Tensor, reply: Tensor, request_mask: Tensor | None = None, **settings: Any
) -> Tensor:
    """The model's predictions [R, V] of a reply [R] to a prompt [N], under these grouping settings."""
    if request_mask is not None:
        settings["request_mask"] = torch.nn.functional.pad(request_mask, (0, len(reply) - 1))
    ids = torch.cat([prompt, reply[:-1]])[None]
    logits = model(ids, prompt_length=len(prompt), logits_to_keep=len(reply), use_cache=False, **settings).logits
    return logits[0].float().log_softmax(-1)
