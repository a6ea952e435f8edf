"""Trains a grouped model on prepared data."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import Subset
from transformers import Trainer, TrainerCallback, set_seed

from longreach.common.errors import InputError
from longreach.convert.grouped import load_grouped
from longreach.convert.grouped.trained import base_fields, write_trained_config
from longreach.data.chat import chat_prompt
from longreach.store.checkpoints import model_folder
from longreach.store.loading import read_config
from longreach.train.grouped.prepare import vocabulary_digest
from longreach.train.grouped.shards import PreparedData
from longreach.train.grouped.student import Student
from longreach.train.prepared import data_digest
from longreach.train.run_folder import Run
from longreach.train.runs import Objective, run_trainer, training_arguments, validation_size

DEPTH, LORA_RANK = 4, 32


@dataclass(frozen=True)
class Recipe:
    """All that decides a run's result. `longreach train grouped --help` explains each field."""

    model: str
    prepared: str
    recipe: str
    epochs: float
    batch_size: int
    learning_rate: float
    warmup_steps: int
    policy: str | None
    depth: int | None
    lora_rank: int | None
    seed: int


def _merging(recipe: Recipe) -> dict[str, Any] | None:
    """The config's `group_merging`. A model that has been trained to merge goes on in the shape that it has."""
    fields = read_config(model_folder(recipe.model))
    options = {"policy": recipe.policy, "depth": recipe.depth, "rank": recipe.lora_rank}
    given, saved = {name: value for name, value in options.items() if value is not None}, fields.get("group_merging")
    if recipe.recipe == "original":
        if saved or recipe.depth or recipe.policy == "learned":
            raise InputError("the recipe original trains only the policy words, of a model that has no LoRA")
        return None
    if saved:
        if saved | given != saved:
            raise InputError(f"{recipe.model} has been trained with {saved}: give those options, or none")
        return saved
    while "base_model" in fields:
        fields = read_config(model_folder(fields["base_model"]))
    layers = fields.get("num_hidden_layers", 2 * DEPTH)
    if recipe.depth and (recipe.depth >= layers or recipe.policy == "words"):
        raise InputError(f"--depth is for the policy learned, and must be less than the model's {layers} layers")
    depth = 0 if recipe.policy == "words" else min(DEPTH, layers // 2)
    return {"policy": "learned", "depth": depth, "rank": LORA_RANK} | given


def train_grouped(run: Run, save_steps: int) -> None:
    recipe: Recipe = run.recipe
    data = PreparedData(Path(recipe.prepared))
    if len(data) < 2:
        raise InputError(f"{recipe.prepared} has one example, but validation needs one too")
    set_seed(recipe.seed)
    merging = _merging(recipe)
    policy = merging["policy"] if merging else "words"
    model, tokenizer = load_grouped(recipe.model, torch.float32, weights_for=[policy], group_merging=merging)
    base = base_fields(recipe.model)
    run.note_input("model", base["base_digest"])
    run.note_input("prepared", data_digest(data.paths))
    if data.metadata["vocabulary"] != vocabulary_digest(tokenizer):
        raise InputError(
            f"{recipe.prepared} was prepared for another vocabulary or chat template than {recipe.model}'s"
        )
    student = Student(model, chat_prompt(tokenizer, ".", ".").input_ids.shape[1])

    def describe(folder: Path) -> None:
        write_trained_config(folder, base, policy, merging, asdict(recipe))

    class CountSteps(TrainerCallback):
        def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            student.step = state.global_step

    held_out = validation_size(len(data))
    arguments = training_arguments(
        run.out,
        recipe.batch_size,
        save_steps,
        num_train_epochs=recipe.epochs,
        learning_rate=recipe.learning_rate,
        warmup_steps=recipe.warmup_steps,
        metric_for_best_model="loss",
        label_names=[],
        seed=recipe.seed,
    )
    trainer = Trainer(
        model=Objective(model, student.loss, saves_frozen=False),
        args=arguments,
        data_collator=student.collate,
        train_dataset=Subset(data, range(held_out, len(data))),
        eval_dataset=Subset(data, range(held_out)),
        callbacks=[CountSteps()],
    )
    run_trainer(trainer, run, describe)
