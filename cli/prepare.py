"""`longreach prepare`"""

import argparse
import json
from pathlib import Path

from longreach.cli import options

CODEC_HELP = "a run of `longreach train codec`, a concept model, or sonar"


def add_command(commands: options.Commands) -> None:
    kinds = commands.add_parser("prepare", help="turn data into what training reads").add_subparsers(required=True)
    _add_grouped(kinds)
    _add_lcm(kinds)


def _add_grouped(kinds: options.Commands) -> None:
    summary = "tokenise examples for a grouped model, and save what it predicts for them ungrouped"
    parser = kinds.add_parser("grouped", help=summary, description=summary)
    count = options.number(int, 1)
    parser.add_argument("model", metavar="MODEL", help=options.MODEL_HELP)
    parser.add_argument("out", metavar="OUT", type=Path, help="a new folder")
    options.add_rows(parser, split="train")
    parser.add_argument("--limit", type=count, help="the most rows to take as examples from each source (default: all)")
    parser.add_argument(
        "--exercises",
        type=options.number(int, 0),
        default=0,
        help="examples to build from the plain text, and the rows with answers, in the data (default: none)",
    )
    parser.add_argument(
        "--max-tokens", type=count, default=16384, help="longer prompts are dropped (default: %(default)s)"
    )
    parser.add_argument("--reply-tokens", type=count, default=512, help="longer replies are cut (default: %(default)s)")
    parser.add_argument("--no-teacher", dest="teacher", action="store_false", help="ids only, as `original` needs")
    parser.add_argument("--seed", type=options.number(int, 0), default=0, help="default: %(default)s")
    parser.add_argument("--resume", action="store_true", help="go on from OUT's last whole shard")
    options.add_device(parser)
    parser.set_defaults(run=run_grouped)


def _add_lcm(kinds: options.Commands) -> None:
    summary = "split a corpus into sentences and embed them, for a concept model"
    parser = kinds.add_parser("lcm", help=summary, description=summary)
    parser.add_argument("codec", metavar="CODEC", help=CODEC_HELP)
    parser.add_argument("out", metavar="OUT", type=Path, help="a new folder")
    add_concept_data(parser, required=True)
    parser.add_argument("--resume", action="store_true", help="go on from OUT's last whole batch of sentences")
    options.add_device(parser)
    parser.set_defaults(run=run_lcm)


def add_concept_data(parser: argparse.ArgumentParser, required: bool) -> None:
    options.add_corpus(parser, split="train", required=required)
    options.add_splitter(parser, default=None)
    parser.add_argument("--language", metavar="CODE", help="for sonar: a FLORES-200 code (default: eng_Latn)")
    parser.add_argument(
        "--max-concepts", type=options.number(int, 2, 2048), default=64, help="in a passage (default: %(default)s)"
    )


def run_grouped(args: argparse.Namespace) -> None:
    from longreach.convert.grouped import load_grouped
    from longreach.store.devices import fast_dtype, pick_device
    from longreach.train.grouped.prepare import Preparation, prepare

    args.columns, device = dict(args.columns), pick_device(args.device)
    model, tokenizer = load_grouped(args.model, fast_dtype(device))
    print(json.dumps(prepare(options.fill(Preparation, args), model.to(device), tokenizer, args.out, args.resume)))


def run_lcm(args: argparse.Namespace) -> None:
    prepare_lcm(args, args.out, args.resume, args.device)


def prepare_lcm(args: argparse.Namespace, out: Path, resume: bool, device: str | None = None) -> None:
    """`args` has a codec, and the options of `add_concept_data`."""
    from longreach.configuration_lcm import LCMConfig
    from longreach.data.rows import read_corpus
    from longreach.modeling_lcm import LCMModel
    from longreach.store.devices import pick_device
    from longreach.store.families import load_concept_model
    from longreach.train.lcm.prepare import Preparation, prepare_concepts
    from longreach.train.run_folder import open_run

    documents = read_corpus(args.data, args.split, args.column)
    is_sonar = args.codec == "sonar"
    model = LCMModel(LCMConfig(codec_type="sonar", predictor_type=None)) if is_sonar else load_concept_model(args.codec)
    model.config.update({name: getattr(args, name) for name in ("splitter", "language") if getattr(args, name)})
    with open_run(options.fill(Preparation, args), out, resume) as run:
        print(json.dumps(prepare_concepts(model.to(pick_device(device)), documents, run)))
