"""Texts, tokenizers and helpers that several test files use."""

import json
import math
import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast, Trainer

from longreach.cli.main import main
from longreach.common.attention import BLOCK_SIZE
from longreach.configuration_lcm import LCMConfig
from longreach.configuration_walsh import WalshConfig
from longreach.grouping import execution_plan
from longreach.grouping.sparse_attention import GOLDEN_RATIO, LOCAL_WINDOW_SIZE, NUM_SINK_TOKENS, NUM_STRIDED_KEYS
from longreach.modeling_lcm import LCMModel
from longreach.modeling_walsh import WalshForCausalLM

ROOT = Path(__file__).parents[1]
CHECKPOINTS = ROOT / "checkpoints"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXCERPT = (ROOT / "examples/the-red-headed-league.txt").read_text(encoding="utf-8")
FACT = "The lighthouse keeper buried his zither under the walnut tree."
QUESTION = "Where did the lighthouse keeper bury his zither?"

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def story(paragraphs, fact_at=5):
    parts = EXCERPT.strip().split("\n\n")[:paragraphs]
    return "\n\n".join([*parts[:fact_at], FACT, *parts[fact_at:]])


STORY = story(12)


def train_tokenizer(template=CHATML, markers=("<|im_start|>", "<|im_end|>"), sentencepiece=False):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace() if sentencepiece else pre_tokenizers.ByteLevel(False)
    backend.decoder = decoders.Metaspace() if sentencepiece else decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=2000,
        special_tokens=["<pad>", *markers],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([EXCERPT], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token=markers[-1], chat_template=template
    )


def write_stock_folder(folder, model_type, tokenizer=None, **fields):
    tokenizer = tokenizer or train_tokenizer()
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 16}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 4096}
    config = AutoConfig.for_model(
        model_type,
        vocab_size=len(tokenizer),
        pad_token_id=tokenizer.pad_token_id,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        tie_word_embeddings=model_type == "qwen3",
        # Large weights, so that a reply depends on every position of the prompt.
        initializer_range=0.3,
        **sizes | fields,
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data.uniform_(0.5, 1.5)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def write_encoder(folder, model_type="bert", pools_by_mean=True):
    tokenizer = train_tokenizer()
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, vocab_size=len(tokenizer), initializer_range=0.2, **sizes)
    AutoModel.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "1_Pooling").mkdir()
    pooling = {"pooling_mode_mean_tokens": pools_by_mean, "pooling_mode_cls_token": not pools_by_mean}
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    return str(folder)


def tiny_walsh(**fields):
    torch.manual_seed(0)
    sizes = {"vocab_size": 97, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    model = WalshForCausalLM(WalshConfig(**sizes | {"num_attention_heads": 4, "max_position_embeddings": 256} | fields))
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)  # biases and norms too
    return model.eval()


def tiny_lcm(predictor="base", **fields):
    torch.manual_seed(0)
    sizes = {"concept_size": 400, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"vocab_size": 260, "codec_hidden_size": 16, "codec_slots": 24, "codec_slot_size": 16}
    sizes |= {"sampling_steps": 3, "num_codebooks": 2, "codebook_size": 8}
    model = LCMModel(LCMConfig(predictor_type=predictor, **sizes | fields))
    for parameter in model.predictor.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


def run(*arguments):
    return main(list(map(str, arguments)))


def download_or_skip(name):
    """Its tokenizer, which shows that the rest can be had."""
    try:
        AutoTokenizer.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} could not be downloaded")


def folder_from(variable, contents):
    if not (os.environ.get(variable) and (folder := Path(os.environ[variable])).is_dir()):
        pytest.skip(f"set {variable} to a folder with {contents}")
    return folder


def overlay(name):
    """The Python of a further environment."""
    if not (python := Path(sys.prefix, "with", name, "bin/python")).exists():
        pytest.skip("run `make overlays oldest` first")
    return python


@contextmanager
def killed_after(steps):
    step = Trainer.training_step

    def step_or_die(trainer, *args, **kwargs):
        if trainer.state.global_step == steps:
            raise KeyboardInterrupt
        return step(trainer, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "training_step", step_or_die)
        yield


def run_python(folder, code, *arguments, python=sys.executable, environment=None):
    """Runs code as a stranger would: in a new process, with an empty module cache, unable to import this package."""
    result = subprocess.run(
        [python, "-c", f"import sys; sys.modules['longreach'] = None\n{code}", *arguments],
        cwd=folder,
        env=os.environ | {"HF_HOME": str(folder / "home"), "HF_HUB_OFFLINE": "1"} | (environment or {}),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def chat(tokenizer, *turns, system=None, **options):
    """The ids of alternating user and assistant turns."""
    messages = [{"role": "system", "content": system}] if system else []
    messages += [{"role": ("user", "assistant")[i % 2], "content": turn} for i, turn in enumerate(turns)]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", **options).input_ids


def verbatim(model, tokenizer, ids, **options):
    """The text that the backbone gets word for word, with a bar for each group."""
    index = model.group(ids, **options).token_index[0]
    return tokenizer.decode(torch.where(index >= 0, ids[0, index], tokenizer.convert_tokens_to_ids("|")))


def question_rows():
    paragraphs = EXCERPT.strip().split("\n\n")
    return [
        {"context": text, "question": f"Who is {i}?", "answers": text.split()[-1:]} for i, text in enumerate(paragraphs)
    ]


def write_rows(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def launch_twice(*arguments):
    """Runs a command as two CPU processes, and returns the JSON that it ends with."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [*launcher, "--nproc-per-node", "2", "-m", "longreach", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=2e-3, rtol=1e-3)


def build_naive_mask(length, sparse_length, sliding_window=None):
    """Return the sparse pattern, as the logarithm of how many times each query counts each key."""
    counts, max_distance = torch.ones(length, length).tril(), sliding_window or length
    for start in range(NUM_SINK_TOKENS + NUM_STRIDED_KEYS + LOCAL_WINDOW_SIZE, sparse_length, BLOCK_SIZE):
        queries, window_start = slice(start, min(start + BLOCK_SIZE, sparse_length)), start - LOCAL_WINDOW_SIZE
        first_key = max(NUM_SINK_TOKENS, start - max(max_distance, LOCAL_WINDOW_SIZE + NUM_STRIDED_KEYS))
        stride, phase = (window_start - first_key) / NUM_STRIDED_KEYS, start // BLOCK_SIZE * GOLDEN_RATIO % 1
        counts[queries, NUM_SINK_TOKENS:window_start] = 0
        for step in range(NUM_STRIDED_KEYS):
            counts[queries, first_key + math.floor((step + phase) * stride)] += stride
    return counts.triu(1 - max_distance).log()[None, None]


def run_naive_forward(base_model, plan, completion_ids=(), sliding_windows=None, **options):
    """Run the base model on one planned prompt, with the sparse pattern and the focus as a full mask in each layer."""
    input_ids = torch.cat([plan.ids, torch.tensor([completion_ids], dtype=torch.long)], 1)
    layers, sparse_length = base_model.model.layers, plan.sparse_prefix_lengths[0]
    with ExitStack() as hooks:
        for index, window in enumerate(sliding_windows or [None] * len(layers)):
            mask = build_naive_mask(input_ids.shape[1], sparse_length, window)
            if plan.focus_bias is not None and index >= round(
                execution_plan.FIRST_FOCUSED_LAYER_FRACTION * len(layers)
            ):
                mask[..., sparse_length:, : plan.ids.shape[1]] += plan.focus_bias[0]

            def replace_mask(module, args, kwargs, mask=mask):
                return args, kwargs | {"attention_mask": mask}

            hooks.enter_context(layers[index].self_attn.register_forward_pre_hook(replace_mask, with_kwargs=True))
        return base_model(input_ids, **options)
