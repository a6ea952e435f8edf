"""Options that several commands share, and what they load."""

import argparse
import math
from collections.abc import Callable
from dataclasses import fields
from typing import TYPE_CHECKING, Any, TypeAlias

from longreach.common.choices import (
    DEFAULT_ENCODER,
    NAMED_RATIOS,
    NO_ENCODER,
    POLICY_NAMES,
    SPLITTER_NAMES,
    default_encoder,
)
from longreach.common.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    from longreach.data.chat import ChatPrompt

Commands: TypeAlias = "argparse._SubParsersAction[Any]"
DTYPES = ("float32", "bfloat16", "float16")
MODEL_HELP = "a grouped model or checkpoint, or a stock model to group: folder or Hub name"
PARTS = ("instruction", "context", "response", "answers", "messages", "system", "tools", "ignore")


def number(kind: type, least: float, most: float = math.inf) -> Callable[[str], Any]:
    """An argparse type for finite numbers within bounds."""

    def parse(text: str) -> Any:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not (least <= value <= most and math.isfinite(value)):
            bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
            name = "whole number" if kind is int else "number"
            raise argparse.ArgumentTypeError(f"must be a {name} {bounds}, not {text}")
        return value

    return parse


def fill(settings: Any, args: argparse.Namespace) -> Any:
    """The dataclass `settings`, from the options of the same names."""
    return settings(**{field.name: getattr(args, field.name) for field in fields(settings)})


def ratio(text: str) -> float | str:
    return text if text in NAMED_RATIOS else number(float, 1)(text)


def add_grouping(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ratio",
        type=ratio,
        help="auto drops nothing; fit drops only what exceeds the window; a number is tokens per position, and 1 is "
        "the stock model (default: as saved, or auto)",
    )
    parser.add_argument("--policy", choices=POLICY_NAMES, help="how to group (default: as saved, or relevance)")
    parser.add_argument("--threshold", type=number(float, 0, 1), help="for words: the attention that joins two words")
    add_encoder(parser)


def add_encoder(parser: argparse.ArgumentParser) -> None:
    about = f"the sentence encoder that matches by meaning, or {NO_ENCODER} (default: as saved, or {DEFAULT_ENCODER})"
    parser.add_argument("--encoder", metavar="MODEL", help=about)


def encoder_settings(args: argparse.Namespace) -> dict[str, Any]:
    return {"encoder": args.encoder, "stock_encoder": default_encoder()}


def grouping_settings(args: argparse.Namespace) -> dict[str, Any]:
    return {"group_ratio": args.ratio, "group_policy": args.policy, "group_threshold": args.threshold}


def dropped_notice(dropped: int, tokens: int) -> str:
    share = f"{dropped:,} of the prompt's {tokens:,} tokens ({dropped / tokens:.0%})"
    return f"Text was dropped: {share} were folded, and not read word for word"


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="such as cpu or cuda:0 (default: the accelerator, if there is one)")


def add_model(parser: argparse.ArgumentParser, about: str = MODEL_HELP) -> None:
    parser.add_argument("model", metavar="MODEL", help=about)
    add_grouping(parser)
    add_device(parser)
    add_dtype(parser)


def add_dtype(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dtype", choices=DTYPES, help="default: the one that is fast on the device")


def load_model(args: argparse.Namespace, any_family: bool = False) -> "tuple[PreTrainedModel, PreTrainedTokenizerBase]":
    from longreach.convert.any_model import load_any
    from longreach.convert.grouped import load_grouped
    from longreach.store.devices import fast_dtype, pick_device

    device, load = pick_device(args.device), load_any if any_family else load_grouped
    model, tokenizer = load(
        args.model, args.dtype or fast_dtype(device), **grouping_settings(args), **encoder_settings(args)
    )
    return model.to(device), tokenizer


def is_grouped(model: "PreTrainedModel") -> bool:
    from longreach.store.families import GROUPED, family_of

    return family_of(model) is GROUPED


def _add_data(parser: argparse.ArgumentParser, files: str, split: str, required: bool = True) -> None:
    parser.add_argument(
        "--data", required=required, nargs="+", help=f"{files}, or Hub data sets as OWNER/NAME[:CONFIG]"
    )
    parser.add_argument("--split", default=split, help="of a Hub data set (default: %(default)s)")


def add_corpus(parser: argparse.ArgumentParser, split: str, required: bool = True) -> None:
    _add_data(parser, "text files, folders of .txt files, JSONL, JSON, CSV or Parquet files", split, required)
    parser.add_argument("--column", default="text", help="that holds a row's document (default: %(default)s)")


def add_rows(parser: argparse.ArgumentParser, split: str, required: bool = True) -> None:
    _add_data(parser, "JSONL, JSON, CSV, Parquet or .txt files", split, required)
    parser.add_argument(
        "--columns",
        nargs="+",
        type=_column,
        default=[],
        metavar="PART=NAME",
        help=f"the column of a part, if it has another name. Parts: {', '.join(PARTS)}. The last takes "
        "several names, with commas between",
    )


def _column(text: str) -> tuple[str, str]:
    part, _, name = text.partition("=")
    if part not in PARTS or not name:
        raise argparse.ArgumentTypeError(f"must be PART=NAME, with a part among {', '.join(PARTS)}, not {text}")
    return part, name


def add_splitter(parser: argparse.ArgumentParser, default: str | None) -> None:
    about = f"how text is cut into sentences; sat needs wtpsplit (default: {default or 'as the codec was trained'})"
    parser.add_argument("--splitter", choices=SPLITTER_NAMES, default=default, help=about)


def add_prompt(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--instruction", required=True, metavar="TEXT", help="the question or request")
    add_documents(parser)
    parser.add_argument("--think", action="store_true", help="let a Qwen3 think before it answers")


def add_documents(parser: argparse.ArgumentParser, required: bool = False) -> None:
    about = "UTF-8 text, PDF, DOCX, PPTX, XLSX, EPUB or HTML, or a directory; - is standard input. It may be repeated."
    parser.add_argument("--document", action="append", required=required, metavar="FILE", help=about)


def read_document(args: argparse.Namespace, always_named: bool = False) -> str:
    """Call it first: it fails faster than a model loads."""
    from longreach.data.document_loaders import read_documents

    return read_documents(args.document or [], always_named)


def add_reply(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--max-new-tokens", type=number(int, 1), help="default: 512, or 4096 with --think")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--temperature", type=number(float, 0), help="sample; default: as the model says")
    choice.add_argument("--no-sample", dest="temperature", action="store_const", const=0, help="decode greedily")


def reply_tokens(args: argparse.Namespace) -> int:
    return args.max_new_tokens or (4096 if args.think else 512)


def sampling(args: argparse.Namespace) -> dict[str, Any]:
    if args.temperature is None:
        return {}
    return {"do_sample": True, "temperature": args.temperature} if args.temperature else {"do_sample": False}


def read_prompt(
    model: "PreTrainedModel", tokenizer: "PreTrainedTokenizerBase", document: str, args: argparse.Namespace
) -> "ChatPrompt":
    from longreach.data.chat import chat_prompt, least_tokens

    tokens = least_tokens(tokenizer, document)
    if is_grouped(model):
        model.model.grouper.check_length(tokens, model.config.group_settings(), is_estimate=True)
    elif tokens > (window := model.config.max_position_embeddings):
        raise InputError(f"the prompt has over {tokens:,} tokens, which exceed the window of {window}")
    return chat_prompt(tokenizer, args.instruction, document, args.think)
