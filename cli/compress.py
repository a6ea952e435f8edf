"""`longreach compress`"""

import argparse
import json
import sys
from typing import Any

from longreach.cli import options

MAX_CHARACTERS = 32_000_000


def add_command(commands: options.Commands) -> None:
    summary = "shorten chat messages, for any model, engine or API"
    parser = commands.add_parser("compress", help=summary, description=summary)
    about = "JSON: a list of messages, or a request that has them (default: standard input)"
    parser.add_argument("file", metavar="FILE", nargs="?", default="-", help=about)
    about = "how many times shorter (default: drop nothing, and only add the focus)"
    parser.add_argument("--ratio", type=options.number(float, 1), help=about)
    options.add_encoder(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from longreach.convert.compress import compress
    from longreach.data.tables import parse_json
    from longreach.data.texts import read_text

    given = parse_json(args.file, read_text(args.file, MAX_CHARACTERS))
    messages: Any = given.get("messages") if isinstance(given, dict) else given
    shorter = compress(messages, args.ratio, args.encoder)
    print(json.dumps(given | {"messages": shorter} if isinstance(given, dict) else shorter))
    before, after = (len(json.dumps(each, ensure_ascii=False)) for each in (messages, shorter))
    if after < before:
        print(f"Text was dropped: the messages went from {before:,} characters to {after:,}.", file=sys.stderr)
