"""What training a codec and training a predictor share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.utils.data import Dataset, Subset
from transformers import Trainer

from longreach.common.errors import InputError
from longreach.modeling_lcm import LCMModel
from longreach.store.families import load_concept_model
from longreach.store.tensor_files import tensor_digest
from longreach.train.run_folder import Run
from longreach.train.runs import Objective, fresh_training, run_trainer, validation_size


def initial_model(run: Run) -> LCMModel:
    """The one that `--init` names."""
    model = load_concept_model(run.recipe.init)
    run.note_input("init", tensor_digest(model.state_dict().items()))
    return model


def train_concept_model(
    model: LCMModel,
    loss: Callable[..., Tensor],
    data: Dataset,
    collate: Callable[[list[Any]], dict[str, Any]],
    run: Run,
    save_steps: int,
) -> None:
    """The data's last examples are held out."""
    if (size := len(data)) < 2:  # type: ignore[arg-type]
        raise InputError("the data is too short: it needs two documents, one of them for validation")
    trained = size - validation_size(size)
    layers = nn.ModuleList(module for module in model.modules() if isinstance(module, nn.ModuleList))

    def describe(folder: Path) -> None:
        model.config.to_json_file(folder / "config.json")
        model.codec.save_tokenizer(folder)

    trainer = Trainer(
        model=Objective(model, loss),
        data_collator=lambda examples: {"batch": collate(examples)},
        train_dataset=Subset(data, range(trained)),
        eval_dataset=Subset(data, range(trained, size)),
        **fresh_training(run.recipe, run.out, save_steps, layers, metric_for_best_model="loss", label_names=[]),
    )
    run_trainer(trainer, run, describe)
