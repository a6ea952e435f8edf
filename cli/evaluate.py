"""`longreach eval`"""

import argparse
import json
from pathlib import Path
from typing import Any

from longreach.cli import options
from longreach.common.errors import InputError

# Named here too, so that `--help` needs no torch.
TASKS = (
    *("questions", "least-overlap", "two-part", "follow-up", "languages", "logs", "json", "table", "code"),
    *("documents", "two-step", "count", "copy", "quote", "summarise", "rewrite", "copy-edit", "list", "maths"),
    *("planted", "table-sum", "table-count", "table-duplicate", "tools", "rows"),
)
PLAIN_METHODS = ("stock", "none", "evidence", "drift")
RATIO_METHODS = (
    *("grouped", "unfocused", "untrained", "original", "dropped", "ablated"),
    *("truncated", "sparse", "bm25", "retrieval"),
)
RECALL_TASKS = ("one_key", "four_keys", "decoys", "passkey")
KEPT_METHODS = ("grouped", "truncated", "bm25", "retrieval")


def _method(text: str) -> str:
    name, _, ratio = text.partition("@")
    if name not in (RATIO_METHODS if ratio else PLAIN_METHODS + RATIO_METHODS):
        raise argparse.ArgumentTypeError(f"{text} is not a method: see --help")
    if ratio in ("", "auto"):
        return name
    return text if ratio == "fit" else f"{name}@{options.ratio(ratio):g}"


def add_command(commands: options.Commands) -> None:
    kinds = commands.add_parser("eval", help="measure quality").add_subparsers(required=True)
    _add_grouping(kinds)
    _add_kept(kinds)
    _add_length(kinds)
    _add_codec(kinds)
    _add_lcm(kinds)


def _add_grouping(kinds: options.Commands) -> None:
    summary = "score a grouped model's replies, beside the stock model and baselines with as many positions"
    parser = kinds.add_parser("grouping", help=summary, description=summary)
    count = options.number(int, 1)
    parser.add_argument("model", metavar="MODEL", help=options.MODEL_HELP)
    options.add_rows(parser, split="validation", required=False)
    parser.add_argument("--documents", nargs="+", metavar="DATA", help="whole documents with questions, for that task")
    parser.add_argument("--languages", nargs="+", metavar="DATA", help="questions in other languages, for that task")
    parser.add_argument("--maths", nargs="+", metavar="DATA", help="worked sums in GSM8K's form, for that task")
    parser.add_argument("--out", required=True, type=Path, help="a folder for the results; a later run adds to it")
    parser.add_argument(
        "--tasks",
        nargs="+",
        choices=TASKS,
        default=["questions"],
        metavar="TASK",
        help=f"of {', '.join(TASKS)} (default: questions)",
    )
    parser.add_argument(
        "--methods",
        nargs="+",
        type=_method,
        default=["stock", "none", "grouped", "grouped@16", "bm25@16"],
        metavar="METHOD",
        help=f"of {', '.join(PLAIN_METHODS)}; and of {', '.join(RATIO_METHODS)}, which take a ratio as in grouped@8, "
        "or else use auto (default: stock none grouped grouped@16 bm25@16)",
    )
    parser.add_argument("--stock", metavar="MODEL", help="default: the model that MODEL was trained from, or MODEL")
    parser.add_argument("--original", metavar="MODEL", help="trained by the original recipe, for that method")
    parser.add_argument("--cases", type=count, default=80, help="of each task (default: %(default)s)")
    parser.add_argument("--tokens", type=count, help="a document's length (default: the task's own)")
    parser.add_argument("--reply-tokens", type=count, help="a reply's most tokens (default: the task's own)")
    about = "cases in a row that share a document and its cache, where the task allows (default: %(default)s)"
    parser.add_argument("--per-document", type=count, default=1, help=about)
    measures = parser.add_mutually_exclusive_group()
    for flag, by_score, by_loss, about in (
        ("--no-loss", True, False, "score replies only, in half the time"),
        ("--loss-only", False, True, "have only stock reply, and measure the others by their loss"),
        ("--with-loss", True, True, "measure the loss on every task, those with answers too"),
    ):
        chosen = {"by_score": by_score, "by_loss": by_loss}
        measures.add_argument(flag, dest="measures", action="store_const", const=chosen, default={}, help=about)
    parser.add_argument("--timed-cases", type=options.number(int, 0), default=3, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="draws the cases (default: %(default)s)")
    options.add_device(parser)
    options.add_dtype(parser)
    _add_encoders(parser)
    parser.set_defaults(run=run_grouping)


def _add_kept(kinds: options.Commands) -> None:
    summary = "count the answers that a selection keeps word for word, beside baselines with as many positions"
    parser = kinds.add_parser("kept", help=summary, description=summary)
    parser.add_argument("model", metavar="MODEL", help=options.MODEL_HELP)
    parser.add_argument("--documents", required=True, nargs="+", metavar="DATA", help="whole documents with questions")
    parser.add_argument("--split", default="validation", help="of a Hub data set (default: %(default)s)")
    about = f"of {', '.join(KEPT_METHODS)}, each with a ratio (default: grouped@8 bm25@8)"
    methods = ["grouped@8", "bm25@8"]
    parser.add_argument("--methods", nargs="+", type=_method, default=methods, metavar="METHOD", help=about)
    options.add_device(parser)
    _add_encoders(parser)
    parser.set_defaults(run=run_kept)


def _add_encoders(parser: argparse.ArgumentParser) -> None:
    options.add_encoder(parser)
    about = "the sentence encoder of the method retrieval (default: %(default)s)"
    parser.add_argument("--retriever", metavar="MODEL", default="sentence-transformers/all-MiniLM-L6-v2", help=about)


def _add_length(kinds: options.Commands) -> None:
    count = options.number(int, 1)
    summary = "measure perplexity and recall past the training length"
    parser = kinds.add_parser("length", help=summary, description=summary)
    parser.add_argument("models", metavar="MODEL", nargs="+", help="Walsh models, or runs of `longreach train walsh`")
    options.add_corpus(parser, split="test")
    parser.add_argument("--out", required=True, type=Path, help="a new folder for the JSON and the plots")
    parser.add_argument(
        "--multiples", nargs="+", type=count, default=[1, 2, 4, 8, 16], help="of that length (default: %(default)s)"
    )
    parser.add_argument("--tasks", nargs="+", choices=RECALL_TASKS, default=RECALL_TASKS, help="default: all")
    parser.add_argument("--training-length", type=count, help="for a model whose config does not state it")
    parser.add_argument("--tokens", type=count, default=65536, help="scored at each length (default: %(default)s)")
    parser.add_argument("--trials", type=count, default=50, help="per task, length and depth (default: %(default)s)")
    options.add_device(parser)
    parser.set_defaults(run=run_length)


def _add_codec(kinds: options.Commands) -> None:
    summary = "measure a codec's round trip, and whether sentences that mean alike lie close"
    parser = kinds.add_parser("codec", help=summary, description=summary)
    parser.add_argument("model", metavar="MODEL", help="a concept model, or a run of `longreach train codec`")
    options.add_corpus(parser, split="test")
    parser.add_argument("--reference", metavar="MODEL", help="a sentence embedder to compare likeness with")
    parser.add_argument("--sentences", type=options.number(int, 11, 5000), default=1000, help="default: %(default)s")
    options.add_device(parser)
    parser.set_defaults(run=run_codec)


def _add_lcm(kinds: options.Commands) -> None:
    summary = "score concept models' next sentences, beside controls and a token model"
    parser = kinds.add_parser("lcm", help=summary, description=summary)
    parser.add_argument("models", metavar="MODEL", nargs="+", help="concept models, or runs of `longreach train lcm`")
    options.add_corpus(parser, split="test")
    parser.add_argument("--out", required=True, type=Path, help="a new folder for the JSON")
    parser.add_argument("--token-model", metavar="MODEL", help="a run of `longreach train walsh`")
    parser.add_argument("--judge", default="openai-community/gpt2", metavar="MODEL", help="default: %(default)s")
    parser.add_argument(
        "--cases", type=options.number(int, 1), default=200, help="places that the judge reads (default: %(default)s)"
    )
    parser.add_argument("--no-controls", dest="controls", action="store_false", help="leave out the shuffled contexts")
    options.add_device(parser)
    parser.set_defaults(run=run_lcm)


def run_grouping(args: argparse.Namespace) -> None:
    from longreach.convert.grouped import load_grouped
    from longreach.data.cases import read_cases
    from longreach.data.documents import read_document_cases
    from longreach.data.library import Library
    from longreach.evals.grouping import tasks as grouping_tasks
    from longreach.evals.grouping.methods import Readers
    from longreach.evals.grouping.report import report_grouping
    from longreach.store.devices import fast_dtype, pick_device

    data = sorted({grouping_tasks.TASKS[task].data for task in args.tasks})
    needs_original = any(method.startswith("original") for method in args.methods)
    for option in [*data, "original"] if needs_original else data:
        if not getattr(args, option):
            raise InputError(f"{option} needs --{option}")
    columns = {"data": dict(args.columns)}
    rows = {
        option: read_document_cases(args.documents, args.split)
        if option == "documents"
        else read_cases(getattr(args, option), args.split, columns.get(option, {}))
        for option in data
    }
    device = pick_device(args.device)
    dtype = args.dtype or fast_dtype(device)
    model, tokenizer = load_grouped(args.model, dtype, **options.encoder_settings(args))
    stock, original = (
        source and load_grouped(source, dtype, **options.encoder_settings(args))[0].to(device)
        for source in (args.stock or model.config.group_base_model, args.original)
    )
    sizes = ("cases", "tokens", "timed_cases", "seed", "per_document", "reply_tokens", "measures")
    report = report_grouping(
        Readers(tokenizer, model.to(device), stock or model, original, _retriever(args, device)),
        {option: Library(cases, tokenizer) for option, cases in rows.items()},
        args.tasks,
        args.methods,
        args.out,
        **{name: getattr(args, name) for name in sizes},
    )
    for task, methods in report.items():
        print(task)
        _print_figures(methods)
    print(f"Wrote {args.out}")


def run_kept(args: argparse.Namespace) -> None:
    import torch

    from longreach.convert.grouped import load_grouped
    from longreach.data.documents import read_document_cases
    from longreach.evals.grouping.kept import report_kept
    from longreach.evals.grouping.methods import Readers
    from longreach.store.devices import fast_dtype, pick_device

    if others := [method for method in args.methods if method.partition("@")[0] not in KEPT_METHODS]:
        raise InputError(f"{others[0]} is not one of {', '.join(KEPT_METHODS)}")
    cases, device = read_document_cases(args.documents, args.split), pick_device(args.device)
    model, tokenizer = load_grouped(args.model, fast_dtype(device), **options.encoder_settings(args))
    readers = Readers(tokenizer, model.to(device), model, retriever=_retriever(args, device))
    with torch.no_grad():
        _print_figures(report_kept(readers, cases, args.methods))


def _retriever(args: argparse.Namespace, device: Any) -> Any:
    from longreach.convert.grouped.encoder import load_encoder

    if not any(method.startswith("retrieval") for method in args.methods):
        return None
    if (encoder := load_encoder(args.retriever)[0]) is None:
        raise InputError("the method retrieval needs a --retriever")
    return encoder.to(device)


def _print_figures(methods: dict[str, dict[str, Any]]) -> None:
    from longreach.data.scores import show_figure

    for method, figures in methods.items():
        print(f"  {method:<13} " + "  ".join(f"{name} {show_figure(value)}" for name, value in figures.items()))


def run_length(args: argparse.Namespace) -> None:
    from longreach.data.rows import read_corpus
    from longreach.evals.walsh.report import report_lengths
    from longreach.store.devices import pick_device

    documents = read_corpus(args.data, args.split, args.column)
    tasks = [task for task in RECALL_TASKS if task in args.tasks]
    sizes = {"multiples": sorted(set(args.multiples)), "tokens": args.tokens, "trials": args.trials, "tasks": tasks}
    reports = report_lengths(args.models, documents, args.out, pick_device(args.device), args.training_length, **sizes)
    for name, report in reports.items():
        print(f"{name}\n  tokens  perplexity  bits per byte" + "".join(f"{task:>11}" for task in tasks))
        for row in report["by_length"]:
            recalls = "".join(
                f"{'no room':>11}" if share is None else f"{share:11.1%}" for share in row["recall"].values()
            )
            print(f"{row['length']:8}{row['perplexity']:12.2f}{row['bits_per_byte']:15.3f}{recalls}")
    print(f"Wrote {args.out}")


def run_codec(args: argparse.Namespace) -> None:
    from longreach.data.rows import read_corpus
    from longreach.evals.lcm.codec import measure_codec
    from longreach.store.devices import pick_device
    from longreach.store.families import load_concept_model

    documents = read_corpus(args.data, args.split, args.column)
    model = load_concept_model(args.model).to(pick_device(args.device))
    print(json.dumps(measure_codec(model, documents, args.sentences, args.reference)))


def run_lcm(args: argparse.Namespace) -> None:
    from longreach.convert.any_model import load_any
    from longreach.data.rows import read_corpus
    from longreach.evals.lcm import concepts
    from longreach.evals.lcm.judge import Judge
    from longreach.store.devices import pick_device
    from longreach.store.families import load_concept_model
    from longreach.store.files import write_json
    from longreach.store.folders import new_folder

    documents, device = read_corpus(args.data, args.split, args.column), pick_device(args.device)
    with new_folder(args.out) as folder:
        models = {source: load_concept_model(source).to(device) for source in args.models}
        methods, first = concepts.concept_methods(models, args.controls), models[args.models[0]]
        if args.token_model:
            model, tokenizer = load_any(args.token_model)
            methods[args.token_model] = concepts.token_method(first, model.to(device), tokenizer)
        stories = concepts.split_stories(first, documents)
        report = concepts.measure_predictions(methods, stories, Judge(args.judge, device), args.cases)
        report["methods"][args.models[0]] |= concepts.measure_continuations(first, stories)
        write_json(folder / "lcm.json", report)
    _print_figures(report["methods"])
    print(f"Wrote {args.out}")
