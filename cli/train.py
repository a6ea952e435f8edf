"""`longreach train`"""

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from longreach.cli import options, prepare
from longreach.common.choices import PREDICTOR_NAMES
from longreach.common.errors import InputError

GROUPED_RECIPES = {
    "distill": {"epochs": 1, "batch_size": 2, "learning_rate": 4e-4, "warmup_steps": 20},
    "original": {"epochs": 3, "batch_size": 4, "learning_rate": 5e-4, "warmup_steps": 100},
}


def add_command(commands: options.Commands) -> None:
    kinds = commands.add_parser("train", help="train a model").add_subparsers(required=True)
    _add_grouped(kinds)
    _add_walsh(kinds)
    _add_codec(kinds)
    _add_lcm(kinds)


def _add_grouped(kinds: options.Commands) -> None:
    summary = "teach a grouped model to read its groups"
    parser = kinds.add_parser("grouped", help=summary, description=summary)
    parser.add_argument("model", metavar="MODEL", help=options.MODEL_HELP)
    _add_run_folder(parser, save_steps=100)
    parser.add_argument("--prepared", required=True, metavar="FOLDER", help="from `longreach prepare grouped`")
    parser.add_argument(
        "--recipe",
        choices=GROUPED_RECIPES,
        default="distill",
        help="distill (default): the adapter and a LoRA learn from the ungrouped model. "
        "original: the adapter and layer 0 learn the responses from word groups",
    )
    for name, kind, least in (
        ("epochs", float, 1e-3),
        ("batch_size", int, 1),
        ("learning_rate", float, 0),
        ("warmup_steps", int, 0),
    ):
        defaults = ", ".join(f"{values[name]} for {recipe}" for recipe, values in GROUPED_RECIPES.items())
        parser.add_argument(
            f"--{name.replace('_', '-')}", type=options.number(kind, least), help=f"default: {defaults}"
        )
    parser.add_argument("--policy", choices=("learned", "words"), help="that distill trains (default: learned)")
    parser.add_argument("--depth", type=options.number(int, 1), help="layers before tokens merge (default: 4)")
    parser.add_argument("--lora-rank", type=options.number(int, 1), help="default: 32")
    parser.add_argument("--seed", type=options.number(int, 0), default=0, help="default: %(default)s")
    parser.set_defaults(run=run_grouped)


def _add_walsh(kinds: options.Commands) -> None:
    parser = _add_fresh_training(kinds, "walsh", "train a Walsh model on short windows, to run on long ones", 500)
    count = options.number(int, 1)
    options.add_corpus(parser, split="train")
    parser.add_argument("--init", metavar="MODEL", help="start from this Walsh model or checkpoint")
    parser.add_argument(
        "--tokenizer", help="a folder or Hub name; otherwise that of --init, or one trained on the data"
    )

    model = parser.add_argument_group("a new model")
    architectures = ("walsh", "alibi", "rope", "rope-skips")
    model.add_argument("--architecture", choices=architectures, default="walsh", help="or a baseline")
    model.add_argument("--vocab-size", type=options.number(int, 257), default=1024, help="of a trained tokenizer")
    _add_sizes(model, width=128, layers=3, heads=4)
    model.add_argument("--max-positions", type=options.number(int, 2), default=16384, help="positions that it can code")
    model.add_argument("--position-gain", type=options.number(float, 0), default=0.3333, help="of the position code")
    model.add_argument(
        "--start",
        choices=("wired", "random"),
        default="wired",
        help="wired: induction heads and, for Walsh, distance channels, if they fit. random: neither",
    )

    run = parser.add_argument_group("the run")
    run.add_argument("--length", type=options.number(int, 2), default=128, help="tokens in a window")
    run.add_argument(
        "--positions",
        choices=("none", "offset", "skips", "weighted-skips"),
        default="weighted-skips",
        help="how they are drawn",
    )
    run.add_argument("--max-skips", type=count, default=4, help="in one window")
    share = options.number(float, 0, 1)
    run.add_argument("--passkey-share", type=share, default=0.0, help="of the windows: one fixed wording")
    run.add_argument("--recall-share", type=share, help="of the other windows: made-up facts, stated and asked for")
    run.add_argument("--lookalike-share", type=share, help="of those left: text after its chance matches")
    run.add_argument("--repeat-share", type=share, default=0.15, help="of the rest: one stretch of text twice")
    run.add_argument("--gradient-checkpointing", action="store_true", help="recompute each layer, to save memory")
    _add_schedule(run, steps=4000, batch=(16, "windows"), learning_rate=5e-3)
    parser.set_defaults(run=run_walsh)


def _add_codec(kinds: options.Commands) -> None:
    parser = _add_fresh_training(
        kinds, "codec", "train the small codec, which turns sentences into vectors and back", 200
    )
    options.add_corpus(parser, split="train")
    parser.add_argument("--teacher", metavar="MODEL", help="a sentence embedder to learn meanings from")
    options.add_splitter(parser, default="rules")
    parser.add_argument("--init", metavar="MODEL", help="start from the codec of this concept model or run")
    model = parser.add_argument_group("a new codec")
    model.add_argument("--vocab-size", type=options.number(int, 257), default=4096, help="of its tokenizer")
    _add_sizes(model, width=192, layers=2, heads=4)
    _add_schedule(parser, steps=1200, batch=(8, "passages"), learning_rate=4e-3)
    parser.set_defaults(run=run_codec)


def _add_lcm(kinds: options.Commands) -> None:
    parser = _add_fresh_training(kinds, "lcm", "train a concept model to predict the next sentence", 100)
    parser.add_argument("--prepared", required=True, metavar="FOLDER", help="from `longreach prepare lcm`")
    parser.add_argument("--codec", help=f"first prepare --data into that folder, with {prepare.CODEC_HELP}")
    prepare.add_concept_data(parser, required=False)
    parser.add_argument("--init", metavar="MODEL", help="start from this concept model or run, of the data's codec")
    model = parser.add_argument_group("a new predictor")
    model.add_argument("--predictor", choices=PREDICTOR_NAMES, default="token-loss", help="the head and its loss")
    _add_sizes(model, width=256, layers=3, heads=8)
    model.add_argument("--dropout", type=options.number(float, 0, 0.9), default=0.15, help="in the predictor")
    _add_schedule(parser, steps=300, batch=(16, "passages"), learning_rate=3e-3)
    parser.set_defaults(run=run_lcm)


def _add_fresh_training(kinds: options.Commands, name: str, summary: str, save_steps: int) -> argparse.ArgumentParser:
    formatter = argparse.ArgumentDefaultsHelpFormatter
    parser = kinds.add_parser(name, help=summary, description=summary, formatter_class=formatter)
    _add_run_folder(parser, save_steps)
    return parser


def _add_sizes(parser: "argparse._ActionsContainer", width: int, layers: int, heads: int) -> None:
    count = options.number(int, 1)
    parser.add_argument("--width", type=count, default=width, help="the hidden size")
    parser.add_argument("--layers", type=count, default=layers, help="transformer layers")
    parser.add_argument("--heads", type=count, default=heads, help="attention heads")


def _add_schedule(
    parser: "argparse._ActionsContainer", steps: int, batch: tuple[int, str], learning_rate: float
) -> None:
    count = options.number(int, 1)
    parser.add_argument("--optimizer", choices=("muon", "adamw"), default="muon", help="for the hidden matrices")
    parser.add_argument("--steps", type=count, default=steps, help="optimiser steps")
    parser.add_argument("--batch-size", type=count, default=batch[0], help=f"{batch[1]} per step and device")
    parser.add_argument("--learning-rate", type=options.number(float, 0), default=learning_rate, help="at its peak")
    parser.add_argument("--seed", type=options.number(int, 0), default=0, help="of the weights and the data")


def _add_run_folder(parser: argparse.ArgumentParser, save_steps: int) -> None:
    parser.add_argument("out", metavar="OUT", type=Path, help="a new folder for the run's checkpoints")
    between = "steps between checkpoints and validations (default: %(default)s)"
    parser.add_argument("--save-steps", type=options.number(int, 1), default=save_steps, help=between)
    parser.add_argument("--resume", action="store_true", help="go on from OUT's last checkpoint, if it has one")


def _train(train: Callable[..., None], recipe: type, args: argparse.Namespace, *more: Any) -> None:
    from longreach.train.run_folder import open_run

    with open_run(options.fill(recipe, args), args.out, args.resume) as run:
        train(run, args.save_steps, *more)


def run_grouped(args: argparse.Namespace) -> None:
    from longreach.train.grouped.run import Recipe, train_grouped

    for name, value in GROUPED_RECIPES[args.recipe].items():
        if getattr(args, name) is None:
            setattr(args, name, value)
    _train(train_grouped, Recipe, args)


def run_walsh(args: argparse.Namespace) -> None:
    from longreach.train.walsh.run import Recipe, train_walsh

    _train(train_walsh, Recipe, args, args.gradient_checkpointing)


def run_codec(args: argparse.Namespace) -> None:
    from longreach.train.lcm.codec import Recipe, train_codec

    _train(train_codec, Recipe, args)


def run_lcm(args: argparse.Namespace) -> None:
    from longreach.train.lcm.predictor import Recipe, train_lcm

    if any((args.codec, args.data, args.splitter, args.language)):
        if not (args.codec and args.data):
            raise InputError("preparing the data needs both --codec and --data")
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise InputError("several processes cannot prepare data: run `longreach prepare lcm` first")
        prepare.prepare_lcm(args, Path(args.prepared), resume=True)
    _train(train_lcm, Recipe, args)
