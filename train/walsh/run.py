"""Trains a Walsh model, or a baseline of the same size with another position code."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import (
    BloomConfig,
    BloomForCausalLM,
    MistralConfig,
    MistralForCausalLM,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    Trainer,
    TrainerCallback,
    set_seed,
)

from longreach.common.errors import InputError
from longreach.configuration_walsh import WalshConfig
from longreach.data.rows import read_corpus
from longreach.data.tokens import tokenize_corpus, train_tokenizer
from longreach.modeling_walsh import WalshForCausalLM
from longreach.store.checkpoints import model_folder
from longreach.store.families import load_language_model
from longreach.store.loading import load_tokenizer, read_config
from longreach.store.walsh_weights import migrate_guarded_model
from longreach.train.run_folder import Run
from longreach.train.runs import fresh_training, run_trainer, validation_size
from longreach.train.walsh.windows import WindowSampler
from longreach.train.walsh.wiring import can_wire, wire_alibi, wire_rope, wire_walsh

LONG_ROPE_BASE = 1e6  # with the usual 10,000, no channel stays still over the distances that skips teach


@dataclass(frozen=True)
class Recipe:
    """All that decides a run's result. `longreach train walsh --help` explains each field."""

    data: list[str]
    split: str
    column: str
    init: str | None
    tokenizer: str | None
    architecture: str
    vocab_size: int
    width: int
    layers: int
    heads: int
    max_positions: int
    position_gain: float
    start: str
    length: int
    positions: str
    max_skips: int
    recall_share: float | None
    lookalike_share: float | None
    passkey_share: float
    repeat_share: float
    optimizer: str
    steps: int
    batch_size: int
    learning_rate: float
    seed: int


def train_walsh(run: Run, save_steps: int, gradient_checkpointing: bool = False) -> None:
    recipe: Recipe = run.recipe
    documents = read_corpus(recipe.data, recipe.split, recipe.column)
    run.note_corpus(documents)
    tokenizer_source = run.checkpoint or recipe.tokenizer or (recipe.init and model_folder(recipe.init))
    tokenizer = (
        load_tokenizer(str(tokenizer_source)) if tokenizer_source else train_tokenizer(documents, recipe.vocab_size)
    )
    set_seed(recipe.seed)
    saved = run.checkpoint or recipe.init
    model = load_language_model(str(saved), torch.float32) if saved else _new_model(recipe, tokenizer)
    if len(tokenizer) > model.config.vocab_size:
        raise InputError(f"the tokenizer has {len(tokenizer)} tokens, but the model only {model.config.vocab_size}")
    model.config.training_length = recipe.length
    if gradient_checkpointing:  # later releases of transformers rename it
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    if isinstance(model, BloomForCausalLM):
        _keep_attention_exact(model)
    takes_positions = isinstance(model, WalshForCausalLM) or recipe.architecture == "rope-skips"

    corpus = tokenize_corpus(documents, tokenizer)
    windows = validation_size(len(corpus) // recipe.length)
    corpus, held_out = np.split(corpus, [-windows * recipe.length])
    sampler = WindowSampler(
        corpus=corpus,
        tokenizer=tokenizer,
        length=recipe.length,
        max_positions=model.config.max_position_embeddings,
        positions=recipe.positions if takes_positions else "none",
        max_skips=recipe.max_skips,
        passkey_share=recipe.passkey_share,
        repeat_share=recipe.repeat_share,
        seed=recipe.seed,
        recall_share=recipe.recall_share or 0,
        lookalike_share=recipe.lookalike_share or 0,
    )

    if not saved and recipe.start == "wired":
        _wire(model, recipe)
    if isinstance(model, WalshForCausalLM) and model.config.distance_channels:
        _freeze_inner_norms(model)

    def collate(examples: list[Any]) -> dict[str, torch.Tensor]:
        if isinstance(examples[0], int):
            batch = sampler(examples)
            # Without a mask, a stock model takes each skip for the start of a packed sequence.
            if recipe.architecture == "rope-skips":
                batch.setdefault("attention_mask", torch.ones_like(batch["input_ids"]))
            return batch
        ids = torch.stack(examples)  # validation windows, which start at position 0
        return {"input_ids": ids, "labels": ids}

    training = fresh_training(recipe, run.out, save_steps, model.base_model)
    trainer = Trainer(
        model=model,
        data_collator=collate,
        train_dataset=range(recipe.steps * training["args"].train_batch_size * training["args"].world_size),
        eval_dataset=torch.from_numpy(held_out).long().view(windows, -1),
        processing_class=tokenizer,
        **training,
    )
    if run.checkpoint and read_config(str(run.checkpoint)).get("guards_position_code"):
        trainer.add_callback(_MigrateResumedWeights())
    run_trainer(trainer, run)
    if model.device.type == "cuda":
        print(f"Peak memory on {model.device}: {torch.cuda.max_memory_allocated() / 1e9:.1f} GB", file=sys.stderr)


def _freeze_inner_norms(model: WalshForCausalLM) -> None:
    """Freeze every LayerNorm but the last. Per-channel gains would mix the subspaces that the induction heads match."""
    for norm in [module for module in model.modules() if isinstance(module, torch.nn.LayerNorm)][:-1]:
        norm.requires_grad_(False)


class _MigrateResumedWeights(TrainerCallback):
    """On resuming, Trainer reloads the checkpoint's tensors, which undoes the migration of a format-2 model."""

    def on_train_begin(self, *_: Any, model: WalshForCausalLM, **__: Any) -> None:
        migrate_guarded_model(model)


def _keep_attention_exact(model: BloomForCausalLM) -> None:
    """Bloom adds its slope times the key's position to each score, and mixed precision would round the score away."""
    for layer in model.transformer.h:
        layer.self_attention.forward = torch.autocast("cuda", enabled=False)(layer.self_attention.forward)


def _new_model(recipe: Recipe, tokenizer: PreTrainedTokenizerBase) -> PreTrainedModel:
    if recipe.width % recipe.heads:
        raise InputError(f"the width {recipe.width} is not a multiple of the {recipe.heads} heads")
    shared = {
        "vocab_size": len(tokenizer),
        "hidden_size": recipe.width,
        "num_hidden_layers": recipe.layers,
        "num_attention_heads": recipe.heads,
        "max_position_embeddings": recipe.max_positions,
        "tie_word_embeddings": True,
        **{name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")},
    }
    if recipe.architecture == "alibi":
        return BloomForCausalLM(BloomConfig(**shared))
    if recipe.architecture.startswith("rope"):
        # A gated MLP has three matrices, so two thirds of the usual width gives the same size.
        sizes = {"intermediate_size": 8 * recipe.width // 3, "num_key_value_heads": recipe.heads}
        if recipe.architecture == "rope-skips":
            shared["trained_with_skips"] = True
            shared["rope_parameters"] = {"rope_type": "default", "rope_theta": LONG_ROPE_BASE}
        return MistralForCausalLM(MistralConfig(**shared, **sizes, sliding_window=None))
    # Row 0 is all ones, which a LayerNorm removes, so new models start at row 1.
    rows = list(range(1, 1 + (recipe.max_positions - 1).bit_length()))
    code = {"position_rows": rows, "position_bits": "centered", "position_gain": recipe.position_gain}
    return WalshForCausalLM(WalshConfig(**shared, **code, intermediate_size=4 * recipe.width))


def _wire(model: PreTrainedModel, recipe: Recipe) -> None:
    if not can_wire(model.config, recipe.max_positions):
        return
    if isinstance(model, BloomForCausalLM):
        wire_alibi(model)
    elif isinstance(model, MistralForCausalLM):
        wire_rope(model)
    elif isinstance(model, WalshForCausalLM):
        wire_walsh(model)
