"""Embeds sentences with a model in the manner of sentence-transformers: the mean of its last states."""

import torch
from torch import Tensor
from tqdm import trange
from transformers import AutoModel

from longreach.common.cpu_kernels import with_cpu_kernels
from longreach.lcm.codecs import PADDING, pad
from longreach.store.loading import load_tokenizer, read_config

CPU_BATCH, ACCELERATOR_BATCH = 64, 1024  # sentences


@torch.no_grad()
def embed_sentences(source: str, sentences: list[str], device: torch.device) -> Tensor:
    """[N, its width], each of length 1."""
    read_config(source)
    tokenizer = load_tokenizer(source)
    model = AutoModel.from_pretrained(source, dtype=torch.float32, trust_remote_code=False).to(device)
    run_model = with_cpu_kernels(type(model).forward)
    ids = tokenizer(sentences, truncation=True).input_ids
    order = sorted(range(len(ids)), key=lambda row: len(ids[row]))
    sums = torch.empty(len(ids), model.config.hidden_size)
    size = CPU_BATCH if device.type == "cpu" else ACCELERATOR_BATCH
    for start in trange(0, len(ids), size, desc="the teacher", unit="batch", disable=None):
        rows = order[start : start + size]
        padded = pad([ids[row] for row in rows], PADDING, device)
        is_real = padded != PADDING
        states = run_model(model, padded.clamp(min=0), attention_mask=is_real.long()).last_hidden_state
        sums[rows] = (states * is_real[..., None]).sum(1).cpu()
    return torch.nn.functional.normalize(sums)
