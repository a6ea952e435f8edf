"""`longreach push`"""

import argparse
from pathlib import Path

from longreach.cli import options


def add_command(commands: options.Commands) -> None:
    summary = "send a model, its code, its tokenizer and a card to the Hub in one commit"
    parser = commands.add_parser("push", help=summary, description=summary)
    parser.add_argument("folder", metavar="FOLDER", type=Path, help="a model of this package, or a checkpoint of one")
    parser.add_argument("repo", metavar="REPO", help="OWNER/NAME")
    parser.add_argument("--private", action="store_true", help="create it private, and refuse one that is public")
    parser.add_argument("--dry-run", action="store_true", help="print the files and the card, and send nothing")
    parser.add_argument(
        "--results", nargs="+", type=Path, default=[], metavar="JSON", help="reports of `longreach eval`, for the card"
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from longreach.convert.hub.push import CARD_FILE, files_to_push, push

    with files_to_push(args.folder, args.repo, args.results) as files:
        for name, content in files.items():
            print(f"{len(content) if isinstance(content, bytes) else content.stat().st_size:>15,}  {name}")
            if args.dry_run and name == CARD_FILE and isinstance(content, bytes):
                print(f"\n{content.decode()}")
        if args.dry_run:
            print("Nothing was sent.")
            return
        pushed = push(files, args.repo, args.private)
    if pushed.kept_card:
        print("The card on the Hub was kept, since somebody wrote or edited it. Delete it there to get a new one.")
    print(f"Pushed {pushed.url}")
