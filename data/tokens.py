"""Trains a tokenizer, and turns documents into one array of ids."""

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from tqdm import trange
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

END_OF_TEXT = "<|endoftext|>"
DOCUMENTS_PER_BATCH = 1000


def train_tokenizer(documents: list[str], vocab_size: int) -> PreTrainedTokenizerBase:
    """Byte-level BPE, with a token for each digit."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator((line for document in documents for line in document.splitlines(True)), trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END_OF_TEXT, pad_token=END_OF_TEXT)


def tokenize_corpus(documents: list[str], tokenizer: PreTrainedTokenizerBase) -> np.ndarray:
    """All documents in order, each closed by the end token."""
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    arrays = []
    for start in trange(0, len(documents), DOCUMENTS_PER_BATCH, desc="tokenising", unit="batch", disable=None):
        batch = documents[start : start + DOCUMENTS_PER_BATCH]
        encoded = tokenizer(batch, add_special_tokens=False, split_special_tokens=True, verbose=False).input_ids
        arrays += [np.array(ids + end, dtype=np.int32) for ids in encoded]
    return np.concatenate(arrays)
