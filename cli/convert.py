"""`longreach convert`"""

import argparse
from pathlib import Path

from longreach.cli import options

CONVENTIONS = ("position_bits", "position_gain", "embedding_scale", "residual_scale", "qkv_layout")


def add_command(commands: options.Commands) -> None:
    kinds = commands.add_parser("convert", help="write a folder that loads as remote code").add_subparsers(
        required=True
    )
    summary = "a stock model, such as a Qwen3 -> a grouped model"
    parser = kinds.add_parser("grouped", help=summary, description=summary)
    _add_paths(parser)
    options.add_grouping(parser)
    parser.add_argument("--dtype", choices=options.DTYPES, default="auto", help="default: the source's")
    parser.set_defaults(run=run_grouped)

    summary = "a Walsh checkpoint in its author's layouts -> a Walsh model"
    parser = kinds.add_parser("walsh", help=summary, description=summary)
    _add_paths(parser)
    parser.add_argument("--tokenizer", help="a folder or a Hub name (default: the source's, if it has one)")
    parser.add_argument("--no-score", action="store_true", help="do not test the conventions on a paragraph of English")
    known = parser.add_argument_group("conventions", "Those that are not given are found by scoring.")
    scale = options.number(float, 0)
    known.add_argument("--position-bits", choices=("binary", "centered"), help="digits as 0 and 1, or -0.5 and 0.5")
    known.add_argument("--position-gain", type=scale, help="multiplies the position code")
    known.add_argument("--embedding-scale", type=scale, help="multiplies token embeddings")
    known.add_argument("--residual-scale", type=scale, help="DeepNet's alpha")
    known.add_argument("--qkv-layout", choices=("blocks", "heads"), help="q, k and v as three blocks, or head by head")
    parser.set_defaults(run=run_walsh)


def _add_paths(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a folder or a Hub name")
    parser.add_argument("out", metavar="OUT", type=Path, help="a new or empty folder")


def run_grouped(args: argparse.Namespace) -> None:
    from longreach.convert.grouped import convert_grouped

    convert_grouped(
        args.source, args.out, args.dtype, **options.grouping_settings(args), **options.encoder_settings(args)
    )
    print(f"Wrote {args.out}")


def run_walsh(args: argparse.Namespace) -> None:
    from longreach.convert.walsh import convert_walsh

    fixed = {name: value for name in CONVENTIONS if (value := getattr(args, name)) is not None}
    result = convert_walsh(args.source, args.out, fixed, args.tokenizer, score=not args.no_score)
    print("Conventions:", *(f"--{name.replace('_', '-')} {value}" for name, value in result.conventions.items()))
    if result.bits_per_byte is not None:
        print(f"They scored best, at {result.bits_per_byte:.2f} bits per byte on a paragraph of English.")
    if not result.is_verified:
        print("They were not tested, and may be wrong for this layout. Scoring with a tokenizer tests them.")
    print(f"Wrote {args.out}")
