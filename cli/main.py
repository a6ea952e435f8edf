"""The `longreach` command. Commands import torch only when they run, so that `--help` answers at once."""

import argparse
import gc
import io
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from longreach.cli import bench, compress, convert, evaluate, export, generate, prepare, push, serve, show, train
from longreach.common.errors import InputError


class _Store(argparse.Action):
    """An option that comes again adds to its list, or takes its last value."""

    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, values: Any, option: str | None = None) -> None:
        given = vars(namespace).setdefault("given", set())
        if self.dest in given and self.nargs == "+":
            values = [*getattr(namespace, self.dest), *values]
        elif self.dest in given and self.dest == "instruction":  # the first would be lost without a word
            parser.error(f"{option} was given twice, but takes one value")
        given.add(self.dest)
        setattr(namespace, self.dest, values)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.register("action", None, _Store)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="longreach", description="Models that make long text cheap.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (generate, serve, show, compress, convert, prepare, train, export, push, evaluate, bench):
        command.add_command(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # as documents are; a locale's encoding may not hold the reply
    args = build_parser().parse_args(argv)

    # Importing torch and transformers makes millions of objects that stay. Searching them for cycles, again and again,
    # slows a short command.
    gc.set_threshold(100_000)

    import transformers
    from huggingface_hub.errors import StrictDataclassError

    # Its report of the weights that conversion adds would read like a fault.
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    try:
        args.run(args)
    except BrokenPipeError:  # a pager was closed
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (InputError, OSError, StrictDataclassError) as error:
        message = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else str(error)
        print(f"longreach: error: {' '.join(message.split())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
