"""`longreach serve` and `longreach chat`"""

import argparse
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from longreach.cli import options
from longreach.common.errors import InputError

if TYPE_CHECKING:
    from longreach.serve.engine import Engine

KEY_VARIABLE = "LONGREACH_API_KEY"
SHUTDOWN_SECONDS = 3
UNLIMITED_BYTES = 2**63


def add_command(commands: options.Commands) -> None:
    summary = "answer OpenAI's chat completions and completions over HTTP"
    parser = commands.add_parser("serve", help=summary, description=summary)
    _add_engine(parser)
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=options.number(int, 0, 65535), default=8000, help="default: %(default)s")
    about = f"that clients must send; repeat it for clients with separate caches (default: ${KEY_VARIABLE}, or none)"
    parser.add_argument("--api-key", action="append", metavar="KEY", help=about)
    parser.add_argument("--name", help="that clients see (default: MODEL, or its folder's name)")
    about = "for the caches of documents that were read, and the one in use (default: %(default)s)"
    parser.add_argument("--cache-gb", type=options.number(float, 0), default=4, metavar="GB", help=about)
    parser.add_argument("--queue", type=options.number(int, 0), default=32, help="requests that may wait (default: 32)")
    parser.set_defaults(run=run_serve)

    summary = "talk about documents in the terminal, which are read once"
    parser = commands.add_parser("chat", help=summary, description=summary)
    _add_engine(parser)
    options.add_documents(parser)
    parser.add_argument("--system", metavar="TEXT", help="the system turn (default: the model's own)")
    parser.add_argument("--think", action="store_true", help="let a Qwen3 think before it answers")
    options.add_reply(parser)
    parser.set_defaults(run=run_chat)


def _add_engine(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument(
        "--int8", action="store_true", help="write replies with 8-bit weights, which is faster on a CPU"
    )


def _engine(args: argparse.Namespace, budget: int) -> "Engine":
    from longreach.serve.engine import Engine

    model, tokenizer = options.load_model(args, any_family=True)
    if tokenizer is None:
        raise InputError(f"{args.model} is a concept model, which writes no tokens: use `longreach generate`")
    return Engine(model, tokenizer, budget, args.int8)


def run_serve(args: argparse.Namespace) -> None:
    try:
        import fastapi  # noqa: F401
        import uvicorn
    except ImportError as error:
        raise InputError("serve needs its extra: pip install '.[serve]'") from error

    from longreach.serve.app import build_app
    from longreach.serve.middleware import is_loopback

    api_keys = args.api_key or ([os.environ[KEY_VARIABLE]] if KEY_VARIABLE in os.environ else [])
    if "" in api_keys:
        raise InputError("the API key is empty")
    # First, so that a port which is in use fails faster than a model loads.
    family = socket.AF_INET6 if ":" in args.host else socket.AF_INET
    with socket.create_server((args.host, args.port), family=family) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        name = args.name or (Path(args.model).resolve().name if Path(args.model).exists() else args.model)
        load = partial(_engine, args, int(args.cache_gb * 1e9))
        app = build_app(load, name, api_keys, is_loopback(args.host), args.queue)
        if not api_keys and not is_loopback(args.host):
            print("There is no --api-key, so anyone who can reach this address may use the model.", file=sys.stderr)
        host = f"[{args.host}]" if family == socket.AF_INET6 else args.host
        print(f"Serving {name} at http://{host}:{listener.getsockname()[1]}/v1", file=sys.stderr, flush=True)
        config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=SHUTDOWN_SECONDS)
        uvicorn.Server(config).run([listener])


def run_chat(args: argparse.Namespace) -> None:
    from longreach.serve.conversation import Chat

    document = options.read_document(args, always_named=True)
    engine = _engine(args, UNLIMITED_BYTES)
    chat = Chat(engine, document, args.system, args.think, options.reply_tokens(args), options.sampling(args))
    print(f"Read {chat.read_document():,} tokens. Ctrl-C stops a reply, and Ctrl-D ends the chat.", file=sys.stderr)
    for line in _typed_lines():
        try:
            outcome = chat.ask(line, lambda text: print(text, end="", flush=True))
        except KeyboardInterrupt:
            print()
        except InputError as error:
            print(f"longreach: error: {error}", file=sys.stderr)
        else:
            print(flush=True)
            if outcome.dropped_tokens:
                print(f"{options.dropped_notice(outcome.dropped_tokens, outcome.prompt_tokens)}.", file=sys.stderr)


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401  gives `input` its line editing and history
    with suppress(EOFError):
        while True:
            if line := input("> " if sys.stdin.isatty() else "").strip():
                yield line
