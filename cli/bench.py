"""`longreach bench`"""

import argparse
import json
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from longreach.cli import options
from longreach.common.errors import InputError

RANDOM_MODEL = "random-qwen3"
GROUPING_PARTS = ("generate", "mixed", "reuse", "pipeline", "command", "batch", "scaling")
SERVE_PARTS = ("stock", "rival", "decoding")
WALSH_PARTS = ("generate", "training", "int8", "compiled", "pipeline", "command")
COMMAND_CHARACTERS = 2000  # of the data, which `bench lcm` gives to the command

Measure = Callable[[argparse.Namespace], tuple[dict[str, Any], Any]]  # gives the rows, and the model that ran


def add_command(commands: options.Commands) -> None:
    kinds = commands.add_parser("bench", help="measure speed").add_subparsers(required=True)
    count = options.number(int, 1)

    parser = _add_kind(kinds, "grouping", "time a grouped model beside stock transformers", _grouping)
    options.add_model(parser, about=f"{options.MODEL_HELP}; or {RANDOM_MODEL}, for Qwen3-0.6B's shape")
    options.add_documents(parser, required=True)
    parser.add_argument("--instruction", required=True, metavar="TEXT", help="the question or request")
    parser.add_argument("--tokens", nargs="+", type=count, default=[8160], help="of a prompt (default: %(default)s)")
    _add_parts(parser, GROUPING_PARTS, 1)
    _add_attention(parser)
    parser.add_argument("--stock-dtype", choices=options.DTYPES, help="the rival's dtype (default: the model's)")
    parser.add_argument("--no-warm-up", dest="warm_up", action="store_false", help="for rounds that take minutes")
    parser.add_argument("--int8", action="store_true", help="for generate and batch: decode with int8 weights")
    parser.add_argument("--min-tokens", type=count, help="group from this length (default: as saved, or 512)")
    parser.add_argument("--new-tokens", type=options.number(int, 2), default=32, help="default: %(default)s")
    parser.add_argument("--batch-size", type=count, default=16, help="for batch (default: %(default)s)")

    parser = _add_kind(kinds, "serve", "time serve beside stock with a reused prefix, and another server", _serve)
    parser.add_argument("model", metavar="MODEL", help=options.MODEL_HELP)
    options.add_documents(parser, required=True)
    parser.add_argument("--tokens", type=count, default=7800, help="of a prompt (default: %(default)s)")
    parser.add_argument("--rival", metavar="URL", help="a server of the same model that you started, up to its /v1")
    parser.add_argument("--new-tokens", type=options.number(int, 2), default=128, help="default: %(default)s")
    parser.add_argument("--int8", action="store_true", help="as for serve")
    _add_parts(parser, SERVE_PARTS, len(SERVE_PARTS))

    parser = _add_kind(kinds, "walsh", "time Walsh beside OPT of the same shape, on random weights", _walsh)
    sizes = {"width": 2048, "layers": 32, "tokens": 2048, "new-tokens": 64, "batch-size": 1}
    for name, size in sizes.items():
        parser.add_argument(f"--{name}", type=count, default=size, help="default: %(default)s")
    _add_parts(parser, WALSH_PARTS, 2)
    _add_attention(parser)
    options.add_device(parser)

    parser = _add_kind(kinds, "lcm", "time a concept model beside rereading all, and one sentence at a time", _lcm)
    parser.add_argument("model", metavar="MODEL", help="a concept model")
    options.add_corpus(parser, split="test")
    _add_parts(parser, ("python", "command"), 1)
    options.add_device(parser)

    parser = _add_kind(kinds, "files", "time convert and export beside copying, and prepare beside tokenising", _files)
    parser.add_argument("model", metavar="MODEL", help="anything that convert or export takes")
    options.add_rows(parser, split="train", required=False)


def _add_kind(kinds: options.Commands, name: str, summary: str, measure: Measure) -> argparse.ArgumentParser:
    parser = kinds.add_parser(name, help=summary, description=summary)
    rounds = "after one to warm up (default: %(default)s)"
    parser.add_argument("--rounds", type=options.number(int, 1), default=5, help=rounds)
    parser.add_argument("--out", type=Path, help="a new folder for the JSON and a plot")
    parser.set_defaults(run=partial(_run, measure))
    return parser


def _add_parts(parser: argparse.ArgumentParser, parts: tuple[str, ...], by_default: int) -> None:
    about = f"what to time (default: {' '.join(parts[:by_default])})"
    parser.add_argument("--through", nargs="+", choices=parts, default=parts[:by_default], help=about)


def _add_attention(parser: argparse.ArgumentParser) -> None:
    about = "transformers' back end for both rivals, such as flash_attention_4; the command keeps sdpa"
    parser.add_argument("--attention", default="sdpa", help=f"{about} (default: %(default)s)")
    parser.add_argument("--gpu-kernels", action="store_true", help="set the config's use_gpu_kernels")


def _set_attention(model: Any, name: str) -> None:
    try:
        model.set_attn_implementation(name)
    except ImportError as error:
        raise InputError(f"{name} cannot run here: {error}") from error


def _run(measure: Measure, args: argparse.Namespace) -> None:
    from longreach.evals.speed.race import describe_machine, plot_speedups
    from longreach.store.files import write_json
    from longreach.store.folders import new_folder

    with new_folder(args.out) if args.out else nullcontext() as folder:
        rows, model = measure(args)
        report = {"rows": rows, "machine": describe_machine(model)}
        print(json.dumps(report, indent=2))
        if folder:
            write_json(folder / "bench.json", report)
            plot_speedups(rows, folder / "bench.png")


def _grouping(args: argparse.Namespace) -> tuple[dict[str, Any], Any]:
    from longreach.convert.grouped.encoder import set_encoder
    from longreach.evals.speed.grouping import GroupingBench, random_qwen3
    from longreach.store.devices import fast_dtype, pick_device

    document, device = options.read_document(args), pick_device(args.device)
    if args.model != RANDOM_MODEL:
        model, tokenizer = options.load_model(args)
    elif "command" in args.through:
        raise InputError(f"the command cannot load {RANDOM_MODEL}: give a real model")
    else:
        model, tokenizer = random_qwen3(document, args.dtype or fast_dtype(device))
        if args.encoder:
            set_encoder(model, args.encoder)
        model.config.update(vars(model.config.group_settings(**options.grouping_settings(args))))
    model.config.group_min_tokens = args.min_tokens or model.config.group_min_tokens
    model.config.use_gpu_kernels = args.gpu_kernels or model.config.use_gpu_kernels
    _set_attention(model.to(device), args.attention)
    sizes = args.new_tokens, args.batch_size, args.rounds, args.stock_dtype, args.warm_up, args.int8
    bench = GroupingBench(args.model, model, tokenizer, args.instruction, document, *sizes)
    rows: dict[str, Any] = {}
    for name in args.through:
        for lengths in [()] if name == "scaling" else zip(args.tokens):
            rows |= getattr(bench, f"time_{name}")(*lengths)
    return rows, model


def _serve(args: argparse.Namespace) -> tuple[dict[str, Any], Any]:
    from longreach.convert.grouped import load_grouped
    from longreach.convert.serving import stock_twin
    from longreach.evals.speed import serving
    from longreach.evals.speed.grouping import cut_document
    from longreach.store.devices import fast_dtype, pick_device

    if not args.rival and "stock" not in args.through:
        raise InputError(f"{args.through[0]} needs --rival")
    text, device = options.read_document(args), pick_device(None)
    model, tokenizer = load_grouped(args.model, fast_dtype(device))
    document, rows = cut_document(tokenizer, text, serving.MIXED_REQUESTS[0], args.tokens), {}
    stock = stock_twin(model.to(device))
    rivals: dict[str, Callable[[str], None]] = {"stock": partial(serving.ask_stock, stock, tokenizer)}
    if args.rival:
        rivals["rival"] = serving.Server(args.rival).ask_all
    with serving.own_server(args.model, *(["--int8"] if args.int8 else [])) as ours:
        for name in filter(args.through.__contains__, rivals):
            rows[f"first tokens, beside {name}"] = serving.time_first_tokens(ours, rivals[name], document, args.rounds)
        if args.rival and "decoding" in args.through:
            rows["decoding"] = serving.time_decoding(ours, serving.Server(args.rival), args.new_tokens, args.rounds)
    return rows, model


def _walsh(args: argparse.Namespace) -> tuple[dict[str, Any], Any]:
    from longreach.evals.speed.walsh import WalshBench, random_twins
    from longreach.store.devices import fast_dtype, pick_device

    device = pick_device(args.device)
    walsh, opt = random_twins(args.width, args.layers, device, fast_dtype(device))
    walsh.config.use_gpu_kernels = args.gpu_kernels
    for model in (walsh, opt):
        _set_attention(model, args.attention)
    bench = WalshBench(walsh, opt, args.tokens, args.new_tokens, args.batch_size, args.rounds)
    return {name: row for part in args.through for name, row in getattr(bench, f"time_{part}")().items()}, walsh


def _lcm(args: argparse.Namespace) -> tuple[dict[str, Any], Any]:
    from longreach.data.rows import read_corpus
    from longreach.evals.speed.concepts import time_concept_command, time_concepts
    from longreach.store.devices import pick_device
    from longreach.store.families import load_concept_model

    documents = read_corpus(args.data, args.split, args.column)
    model = load_concept_model(args.model).to(pick_device(args.device))
    rows = time_concepts(model, documents, args.rounds) if "python" in args.through else {}
    if "command" in args.through:
        rows |= time_concept_command(args.model, documents[0][:COMMAND_CHARACTERS], model.device, args.rounds)
    return rows, model


def _files(args: argparse.Namespace) -> tuple[dict[str, Any], Any]:
    from tempfile import TemporaryDirectory

    from longreach.evals.speed.files import FilesBench
    from longreach.train.grouped.prepare import Preparation

    whole = {"limit": None, "exercises": 0, "max_tokens": 2**31, "reply_tokens": 2**31, "teacher": False, "seed": 0}
    plan = Preparation(args.model, args.data, args.split, dict(args.columns), **whole)  # type: ignore[arg-type]
    with TemporaryDirectory() as scratch:
        bench = FilesBench(Path(scratch), args.rounds)
        prepared = bench.time_prepare(plan) if args.data else {}
        return bench.time_folders(args.model) | prepared, None
