"""`longreach show`"""

import argparse
import html
import os
import re
import sys
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from longreach.cli import options
from longreach.common.errors import InputError

# How text is read: the marks around it, and what they mean.
KINDS = {
    "exact": ("", "", ""),
    "skimmed": ("⟨", "⟩", "is skimmed: all of it is kept, and the reply attends to all of it"),
    "focused": ("⟪", "⟫", "is the focus: the query attends more to it or, after merged text, it is quoted"),
    "group": ("⟦", "⟧", "takes one position: the model is not given it word for word"),
}
LEGEND = " ".join(f"Text between {left} and {right} {meaning}." for left, right, meaning in KINDS.values() if left)
PAGE = """<!doctype html>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<title>A grouped prompt</title>
<style>
body {{ max-width: 60rem; margin: 2rem auto; padding: 0 1rem; font: 1rem/1.6 system-ui, sans-serif; color: #111 }}
main {{ white-space: pre-wrap; overflow-wrap: anywhere }}
.exact {{ background: #ffef9e }}
.focused {{ background: #c8f0d0 }}
.group {{ color: #6b6b6b }}
span::before {{ content: attr(data-left); color: #0b57d0 }}
span::after {{ content: attr(data-right); color: #0b57d0 }}
</style>
<h1>{summary}</h1>
<p>The model reads <span class="exact">text in yellow</span> as the stock model would. {legend}</p>
<hr>
<main>{body}</main>
"""


class Span(NamedTuple):
    text: str
    tokens: int
    kind: str


def add_command(commands: options.Commands) -> None:
    summary = "print the prompt with its skimmed, focused and folded text marked"
    parser = commands.add_parser("show", help=summary, description=f"{summary}. {LEGEND}")
    options.add_prompt(parser)
    options.add_model(parser)
    parser.add_argument("--html", metavar="FILE", type=Path, help="write a page to this new file instead")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    import torch

    if args.html and args.html.exists():
        raise InputError(f"{args.html} already exists")
    document = options.read_document(args)
    model, tokenizer = options.load_model(args)
    prompt = options.read_prompt(model, tokenizer, document, args)
    with torch.no_grad():
        plan = model.group(prompt.input_ids, request_mask=prompt.request_mask)

    spans, tokens, dropped = _spans(plan, prompt.input_ids[0], tokenizer), plan.starts.shape[1], int(plan.folded.sum())
    summary = f"{tokens:,} tokens take {plan.ids.shape[1]:,} positions. "
    summary += options.dropped_notice(dropped, tokens) if dropped else "Nothing was dropped"
    if args.html:
        args.html.write_text(_page(spans, summary), encoding="utf-8")
        print(f"{summary}. Wrote {args.html}")
    else:
        print(_marked_text(spans, dim=sys.stdout.isatty() and not os.environ.get("NO_COLOR")))
        print(f"{summary}. {LEGEND}", file=sys.stderr)


def _spans(plan: Any, ids: Any, tokenizer: Any) -> list[Span]:
    """Each group, the focus, and each stretch of tokens that are read alike."""
    from tokenizers.decoders import DecodeStream

    # As a stream, so that a character of several tokens comes out whole.
    stream = DecodeStream(skip_special_tokens=False)
    texts = [stream.step(tokenizer.backend_tokenizer, token) or "" for token in ids.tolist()]
    groups = (plan.starts[0].cumsum(0) * plan.folded[0]).tolist()
    kinds = [
        "group" if group else "focused" if is_focused else "skimmed" if is_sparse else "exact"
        for group, is_focused, is_sparse in zip(groups, plan.focused[0].tolist(), plan.skimmed[0].tolist(), strict=True)
    ]
    pieces = list(zip(kinds, groups, texts, strict=True))
    if plan.repeated.any():
        focus = ((plan.token_index[0] < 0) & (plan.ids[0] >= 0)).nonzero()[:, 0].tolist()
        text = tokenizer.decode(plan.ids[0, focus])
        place = int(plan.token_index[0, focus[-1] + 1])
        pieces[place:place] = [("focused", 0, text), *(("focused", 0, "") for _ in focus[1:])]

    spans = []
    for (kind, _), members in groupby(pieces, key=lambda piece: piece[:2]):
        parts = [text for *_, text in members]
        spans.append(Span("".join(parts), len(parts), kind))
    return spans


def _marked_text(spans: list[Span], dim: bool) -> str:
    # A document's own control characters must not drive the terminal.
    controls = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
    marked = []
    for text, _, kind in spans:
        left, right, _ = KINDS[kind]
        shown = left + controls.sub(lambda found: repr(found[0])[1:-1], text) + right
        marked.append(f"\x1b[2m{shown}\x1b[0m" if dim and kind == "group" else shown)
    return "".join(marked)


def _page(spans: list[Span], summary: str) -> str:
    body = ""
    for text, tokens, kind in spans:
        left, right, _ = KINDS[kind]
        marks = f'data-left="{left}" data-right="{right}"'
        body += f'<span class="{kind}" {marks} title="{tokens} tokens">{html.escape(text)}</span>'
    return PAGE.format(summary=summary, legend=LEGEND, body=body)
