"""`longreach generate`"""

import argparse
import json
import sys
import time
from collections.abc import Callable
from typing import Any

from longreach.cli import options
from longreach.common.errors import InputError

ROWS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "prompt_tokens": ("prompt tokens", "{:,}".format),
    "grouped_tokens": ("positions", "{:,}".format),
    "skimmed_tokens": ("skimmed", "{:,}".format),
    "focused_tokens": ("focused", "{:,}".format),
    "repeated_tokens": ("repeated", "{:,}".format),
    "dropped_tokens": ("dropped", "{:,}".format),
    "attention_saved": ("attention saved (estimate)", "{:.1%}".format),
    "cache_bytes": ("cache", lambda size: f"{size / 1e6:,.1f} MB"),
    "peak_memory_bytes": ("peak memory", lambda size: f"{size / 1e6:,.0f} MB"),
    "first_token_seconds": ("first token", "{:.2f} s".format),
    "seconds": ("in all", "{:.2f} s".format),
    "new_tokens": ("new tokens", "{:,}".format),
    "tokens_per_second": ("tokens per second", "{:.1f}".format),
}


def add_command(commands: options.Commands) -> None:
    summary = "answer a request about a document, or continue a text, and report what that cost"
    parser = commands.add_parser("generate", help=summary, description=summary)
    options.add_prompt(parser)
    options.add_model(parser, about="any model of this package, or a stock model to group: folder or Hub name")
    options.add_reply(parser)
    parser.add_argument(
        "--concepts",
        type=options.number(int, 1),
        default=16,
        help="for a concept model: the most sentences (default: %(default)s)",
    )
    parser.add_argument("--int8", action="store_true", help="on a CPU, decode with int8 weights, which is faster")
    parser.add_argument("--compare", action="store_true", help="also run the ungrouped prompt")
    parser.add_argument("--json", action="store_true", help="print one JSON object and nothing else")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    document = options.read_document(args)
    model, tokenizer = options.load_model(args, any_family=True)
    if args.compare and not options.is_grouped(model):
        raise InputError("--compare is for grouped models")
    report = (
        _continue_concepts(model, document, args) if tokenizer is None else _reply(model, tokenizer, document, args)
    )
    print(json.dumps(report) if args.json else _table(report), file=sys.stdout if args.json else sys.stderr)
    if report.get("dropped_tokens") and not args.json:
        print(f"\n{options.dropped_notice(report['dropped_tokens'], report['prompt_tokens'])}.", file=sys.stderr)


def _continue_concepts(model: Any, document: str, args: argparse.Namespace) -> dict[str, Any]:
    from longreach.data.chat import with_document

    if args.int8:
        raise InputError("--int8 requires a grouped or Walsh model")
    if args.max_new_tokens:
        raise InputError("a concept model writes sentences: give --concepts, not --max-new-tokens")
    if sum(map(len, document.split())) > model.config.max_position_embeddings * model.config.max_sentence_characters:
        raise InputError(f"the document has more than the {model.config.max_position_embeddings} sentences that fit")
    text, start = with_document(document, args.instruction), time.perf_counter()
    written = model.generate(text, args.concepts, args.temperature or 0)[len(text) :].strip()
    seconds, given = time.perf_counter() - start, model.split_into_concepts(text)
    if not args.json:
        print(written)
    tokens = sum(map(len, model.codec.tokenize(given)))
    return {"text": written, "prompt_tokens": tokens, "grouped_tokens": len(given), "seconds": seconds}


def _reply(model: Any, tokenizer: Any, document: str, args: argparse.Namespace) -> dict[str, Any]:
    from transformers import TextStreamer

    from longreach.evals.speed.timing import timed_generate

    prompt, is_grouped = options.read_prompt(model, tokenizer, document, args), options.is_grouped(model)
    tokens = prompt.input_ids.shape[1]
    window = model.config.context_window if is_grouped else model.config.max_position_embeddings
    if (args.compare or not is_grouped) and tokens >= window:
        cause = f"the prompt's {tokens} tokens exceed the window of {window}"
        raise InputError(f"--compare cannot run: ungrouped, {cause}" if args.compare else cause)
    most = options.reply_tokens(args)
    settings = {"max_new_tokens": most if is_grouped else min(most, window - tokens)} | options.sampling(args)

    def answer(title: str, **grouping: Any) -> dict[str, Any]:
        if args.compare and not args.json:
            print(f"--- {title} ---", flush=True)
        streamer = None if args.json else TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
        result = timed_generate(model, prompt.input_ids, streamer, **settings, **grouping)
        return {
            "text": tokenizer.decode(result.reply_ids, skip_special_tokens=True),
            "prompt_tokens": tokens,
            "grouped_tokens": result.positions,
            **(_describe_plan(result.plan, tokens) if is_grouped else {"attention_saved": 0.0}),
            "cache_bytes": result.cache_bytes,
            "peak_memory_bytes": result.peak_memory_bytes,
            "first_token_seconds": result.first_token_seconds,
            "new_tokens": len(result.reply_ids),
            "tokens_per_second": result.tokens_per_second,
        }

    # The first pass pages the weights in, which is part of loading and would be charged to whichever run came first.
    timed_generate(model, prompt.input_ids[:, -2:], max_new_tokens=1)
    int8 = {"decode_int8": True} if args.int8 else {}
    report = answer("grouped", request_mask=prompt.request_mask, **int8) if is_grouped else answer("", **int8)
    return report | ({"stock": answer("stock", group_ratio=1)} if args.compare else {})


def _describe_plan(plan: Any, token_count: int) -> dict[str, Any]:
    """`plan` is None if the base model prefilled the prompt."""
    from longreach.grouping.sparse_attention import estimate_attended_pairs

    masks = {"skimmed": "skimmed", "focused": "focused", "repeated": "repeated", "dropped": "folded"}
    counts = {f"{key}_tokens": 0 if plan is None else int(getattr(plan, name).sum()) for key, name in masks.items()}
    lengths = (token_count, 0) if plan is None else (plan.ids.shape[1], plan.sparse_prefix_lengths[0])
    return counts | {"attention_saved": 1 - estimate_attended_pairs(*lengths) / estimate_attended_pairs(token_count, 0)}


def _table(report: dict[str, Any]) -> str:
    reports, rows = ([report, report["stock"]], [["", "grouped", "stock"]]) if "stock" in report else ([report], [])
    for key, (label, show) in ROWS.items():
        if key in report:
            rows.append([label, *("-" if column[key] is None else show(column[key]) for column in reports)])
    return "".join(f"\n{label:<27}" + "".join(f"{cell:>12}" for cell in cells) for label, *cells in rows)
