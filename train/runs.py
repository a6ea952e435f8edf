"""What every training run shares: Trainer's arguments, checkpoints, and a loss in the form that Trainer takes."""

import json
import math
import shutil
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import parse_flag_from_env
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import Trainer, TrainerCallback, TrainingArguments

from longreach.common.errors import InputError
from longreach.store.checkpoints import checkpoints, model_folder, trainer_state
from longreach.train.muon import Muon
from longreach.train.run_folder import STAGING_FOLDER, Run

VALIDATION_SHARE = 0.02
MAX_VALIDATION_EXAMPLES = 256
BETAS = (0.9, 0.98)


class OneDeviceArguments(TrainingArguments):
    """Without a launcher, Trainer would cut each batch up among the GPUs, and our batches are not all tensors."""

    @property
    def n_gpu(self) -> int:
        return min(super().n_gpu, 1)


class Objective(nn.Module):
    """Gives Trainer a loss as `forward`, while checkpoints hold the model's own state, or only what of it trains.

    A batch is {"batch": the loss's arguments}. The first must be a tensor, from which Trainer counts the rows.
    """

    def __init__(self, model: nn.Module, loss: Callable[..., Tensor], saves_frozen: bool = True) -> None:
        super().__init__()
        self.model, self.loss, self.saves_frozen = model, loss, saves_frozen

    def forward(self, batch: dict[str, Any], return_loss: bool = True) -> dict[str, Tensor]:
        if self.training:
            return {"loss": self.loss(**batch)}
        with torch.random.fork_rng():  # the same noise at each validation
            torch.manual_seed(0)
            return {"loss": self.loss(**batch)}

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:  # type: ignore[override]
        if self.saves_frozen:
            return self.model.state_dict()
        return {name: weights.detach() for name, weights in self.model.named_parameters() if weights.requires_grad}

    def load_state_dict(self, state_dict: Mapping[str, Tensor], *args: Any, **kwargs: Any) -> Any:
        if set(state_dict) != set(self.state_dict()):
            raise InputError("the checkpoint holds other tensors than this recipe trains")
        return self.model.load_state_dict(state_dict, strict=False)._replace(missing_keys=[])


def validation_size(examples: int) -> int:
    return min(max(int(examples * VALIDATION_SHARE), 1), MAX_VALIDATION_EXAMPLES)


def training_arguments(out: Path, batch_size: int, save_steps: int, **particular: Any) -> TrainingArguments:
    has_accelerator = torch.accelerator.is_available()
    return OneDeviceArguments(
        output_dir=str(out / STAGING_FOLDER),
        per_device_train_batch_size=batch_size,
        per_device_eval_batch_size=batch_size,
        use_cpu=not has_accelerator,
        bf16=torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False),
        eval_strategy="steps",
        eval_steps=save_steps,
        save_steps=save_steps,
        logging_steps=max(save_steps // 5, 1),
        logging_nan_inf_filter=False,
        disable_tqdm=not sys.stderr.isatty(),
        prediction_loss_only=True,
        remove_unused_columns=False,
        dataloader_pin_memory=has_accelerator,
        report_to="none",
        **particular,
    )


def fresh_training(recipe: Any, out: Path, save_steps: int, layers: nn.Module, **particular: Any) -> dict[str, Any]:
    """Trainer's arguments and optimiser for training from scratch. Muon takes the matrices in `layers`."""
    if recipe.optimizer == "muon" and parse_flag_from_env("ACCELERATE_USE_FSDP"):
        raise InputError("Muon needs whole matrices, which FSDP cuts up: give --optimizer adamw, or launch with DDP")
    arguments = training_arguments(
        out,
        recipe.batch_size,
        save_steps,
        max_steps=recipe.steps,
        learning_rate=recipe.learning_rate,
        lr_scheduler_type="warmup_stable_decay",
        lr_scheduler_kwargs={"num_decay_steps": 2 * recipe.steps // 3, "decay_type": "linear"},
        warmup_steps=recipe.steps // 20,
        adam_beta2=BETAS[1],
        weight_decay=0.05,
        seed=recipe.seed,
        **particular,
    )
    muon = Muon, {"network": layers, "lr": recipe.learning_rate, "betas": BETAS}
    return {"args": arguments, "optimizer_cls_and_kwargs": muon if recipe.optimizer == "muon" else None}


class _PublishCheckpoints(TrainerCallback):
    """Moves each checkpoint into the run's folder once it is whole, and removes those that are not last or best."""

    def __init__(self, trainer: Trainer, describe: Callable[[Path], None] | None) -> None:
        self.accelerator, self.describe = trainer.accelerator, describe

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        """Validation comes before each save, so the checkpoints that stay are from before the fault."""
        if not all(math.isfinite(logs.get(name, 0)) for name in ("loss", "eval_loss")):
            raise InputError(f"training diverged by step {state.global_step}: start anew with a lower --learning-rate")

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.accelerator.wait_for_everyone()
        if not state.is_world_process_zero:
            return
        staging = Path(args.output_dir)
        staged = staging / f"checkpoint-{state.global_step}"
        if self.describe:
            self.describe(staged)
        staged.rename(staging.parent / staged.name)
        for step, folder in checkpoints(staging.parent).items():
            if step not in (state.global_step, state.best_global_step):
                shutil.rmtree(folder.rename(staging / folder.name))


def run_trainer(trainer: Trainer, run: Run, describe: Callable[[Path], None] | None = None) -> None:
    """Trains what is left, and prints the checkpoint that stands for the run. `describe` adds files to each."""
    staging = Path(trainer.args.output_dir)
    out, checkpoint = run.out, run.checkpoint
    trainer.add_callback(_PublishCheckpoints(trainer, describe))
    trainer.accelerator.wait_for_everyone()  # each process must have checked the folder first
    if trainer.is_world_process_zero():
        shutil.rmtree(staging, ignore_errors=True)  # what a killed save left
        run.save_settings()
    state = trainer_state(checkpoint) if checkpoint else None
    if state is None or state["global_step"] < state["max_steps"]:
        run.check_checkpoint()
        try:
            trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
        except ValueError as error:
            if "parameter group" not in str(error):
                raise
            raise InputError(
                f"{checkpoint} trained other tensors than this release: begin a new run from it"
            ) from error
        except (SafetensorError, RuntimeError) as error:  # how safetensors and torch report a full disk
            if not any(staging.glob("checkpoint-*")):
                raise
            raise OSError(f"a checkpoint could not be saved in {out}: make room, then --resume. {error}") from error
    trainer.accelerator.wait_for_everyone()
    if trainer.is_world_process_zero():
        shutil.rmtree(staging, ignore_errors=True)
    chosen = Path(model_folder(str(out)))
    losses = [entry["eval_loss"] for entry in trainer_state(chosen)["log_history"] if "eval_loss" in entry]
    trainer.accelerator.print(json.dumps({"checkpoint": str(chosen), "validation_loss": losses[-1]}))
