"""`walsh-small` keeps its recall and perplexity after fine-tuning, in int8 and in bfloat16."""

import pytest
import torch
from samples import CHECKPOINTS, EXCERPT
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers import Trainer, TrainingArguments

from longreach.store.families import load_language_model
from longreach.store.loading import load_tokenizer

WALSH = str(CHECKPOINTS / "walsh-small")
CONTEXT_LENGTH = 2048  # 16 times the training length
QUESTION, ANSWER = "\nThe lighthouse log gives", " 40721"


class Float32Accumulation(TorchFunctionMode):
    """Computes matmuls as bfloat16 hardware does: rounded operands and results. Most CPUs' own kernels are too slow."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func not in (functional.linear, functional.scaled_dot_product_attention):
            return func(*args, **kwargs or {})
        return func(*(argument.float() for argument in args), **kwargs or {}).to(args[0].dtype)


@pytest.fixture(scope="module")
def sample():
    """Return token IDs [1, CONTEXT_LENGTH] that state a key near the start and end with it, and the key's IDs."""
    texts = [EXCERPT[:8000], f"{QUESTION}{ANSWER}.\n", QUESTION, ANSWER]
    text, statement, question, answer = load_tokenizer(WALSH)(texts).input_ids
    ids = (text[:100] + statement + text[100:])[: CONTEXT_LENGTH - len(question + answer)] + question + answer
    return torch.tensor([ids]), answer


@torch.no_grad()
def measure_perplexity_and_recall(model, sample):
    """Run the sample at the model's last positions."""
    ids, answer = sample
    outputs = model.eval()(ids, position_ids=torch.arange(16384 - CONTEXT_LENGTH, 16384)[None], labels=ids)
    return outputs.loss.exp().item(), outputs.logits[0, -len(answer) - 1 : -1].argmax(-1).tolist() == answer


@pytest.fixture(scope="module")
def expected(sample):
    perplexity, _ = measure_perplexity_and_recall(load_language_model(WALSH, torch.float32), sample)
    return pytest.approx(perplexity, rel=0.03), True


def test_recall_after_default_trainer_steps(sample, expected, tmp_path):
    model = load_language_model(WALSH, torch.float32)
    windows = load_tokenizer(WALSH)(EXCERPT[-8000:], return_tensors="pt").input_ids[0, : 20 * 64].view(20, 64)
    arguments = TrainingArguments(
        tmp_path, max_steps=20, per_device_train_batch_size=1, save_strategy="no", use_cpu=True
    )
    Trainer(model, arguments, train_dataset=[{"input_ids": ids, "labels": ids} for ids in windows]).train()
    assert measure_perplexity_and_recall(model, sample) == expected


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_recall_under_dynamic_int8_quantization(sample, expected):
    model = torch.ao.quantization.quantize_dynamic(load_language_model(WALSH, torch.float32), {torch.nn.Linear})
    assert measure_perplexity_and_recall(model, sample) == expected


def test_recall_in_bfloat16(sample, expected):
    model = load_language_model(WALSH, torch.bfloat16)
    with Float32Accumulation():
        assert measure_perplexity_and_recall(model, sample) == expected


@torch.no_grad()
def test_recall_with_the_servers_int8_decoding(sample):
    (ids, answer), model = sample, load_language_model(WALSH, torch.float32)
    expected_loss = functional.cross_entropy(model(ids, logits_to_keep=65).logits[0, :-1], ids[0, -64:])
    output = model.generate(
        ids[:, :-64],
        max_new_tokens=64,
        prefix_allowed_tokens_fn=lambda _, prefix: [int(ids[0, len(prefix)])],
        decode_int8=True,
        output_logits=True,
        return_dict_in_generate=True,
    )
    logits = torch.cat(output.logits)
    assert logits[-len(answer) :].argmax(-1).tolist() == answer
    assert (functional.cross_entropy(logits, ids[0, -64:]) - expected_loss).exp() < 1.03
