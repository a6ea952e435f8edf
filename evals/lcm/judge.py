"""Has a language model, such as GPT-2, say how well sentences follow a context."""

import torch
from torch import nn
from transformers import AutoModelForCausalLM

from longreach.common.compat import CACHE_ARGUMENT
from longreach.lcm.codecs import PADDING, pad
from longreach.store.loading import load_tokenizer, read_config

CONTEXT_TOKENS, SENTENCE_TOKENS = 512, 128


class Judge:
    def __init__(self, source: str, device: torch.device) -> None:
        read_config(source)
        self.tokenizer = load_tokenizer(source)
        self.model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, trust_remote_code=False)
        self.model.to(device)

    @torch.no_grad()
    def losses(self, context: str, sentences: list[str]) -> list[float]:
        """Nats per token of each sentence. The context is read once for all."""
        encode, distinct = self.tokenizer.encode, list(dict.fromkeys(sentences))
        ids = [self.tokenizer.eos_token_id, *encode(context, add_special_tokens=False, verbose=False)[-CONTEXT_TOKENS:]]
        read = self.model.base_model(torch.tensor([ids], device=self.model.device), use_cache=True)
        read[CACHE_ARGUMENT].batch_repeat_interleave(len(distinct))
        rows = [encode(f" {sentence}", add_special_tokens=False)[:SENTENCE_TOKENS] for sentence in distinct]
        labels = pad(rows, PADDING, self.model.device)
        states = self.model.base_model(labels.clamp(min=0), **{CACHE_ARGUMENT: read[CACHE_ARGUMENT]}).last_hidden_state
        states = torch.cat([read.last_hidden_state[:, -1:].expand(len(rows), -1, -1), states[:, :-1]], 1)
        logits = self.model.get_output_embeddings()(states[labels != PADDING])
        losses = nn.functional.cross_entropy(logits, labels[labels != PADDING], reduction="none")
        means = [row.mean().item() for row in losses.split(list(map(len, rows)))]
        return [means[distinct.index(sentence)] for sentence in sentences]
