"""`longreach export`"""

import argparse
from pathlib import Path

from longreach.cli import options


def add_command(commands: options.Commands) -> None:
    summary = "turn a training checkpoint into a Hub-ready folder"
    parser = commands.add_parser("export", help=summary, description=summary)
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="a checkpoint, or a run's folder for its best or last")
    parser.add_argument("out", metavar="OUT", type=Path, help="a new or empty folder")
    about = "default: as trained; a bare grouped one, float16. Only such a one takes float8_e5m2"
    parser.add_argument("--dtype", choices=(*options.DTYPES, "float8_e5m2"), help=about)
    forms = parser.add_mutually_exclusive_group()
    for form, about in (
        ("bare", "no code, and of a grouped model only what was trained"),
        ("stock", "a grouped model's backbone as a stock model, for an engine that takes prompt embeddings"),
    ):
        forms.add_argument(f"--{form}", dest="form", action="store_const", const=form, help=about)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from longreach.convert.export import export

    export(args.checkpoint, args.out, args.dtype, args.form)
    print(f"Wrote {args.out}")
