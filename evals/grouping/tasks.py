"""The tasks that grouping is measured on."""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from random import Random
from typing import Any, NamedTuple

from longreach.common.errors import InputError
from longreach.data import tasks
from longreach.data.cases import Case, ask
from longreach.data.library import split_sentences
from longreach.data.records import LINES, TEMPLATES, exact_value
from longreach.data.tasks import Draw

GOODS = """
    anchor anvil apron axe barrel basket bell blanket bottle broom bucket candle carpet chain chisel clock compass crate
    curtain cushion drum fence flask funnel hammer helmet jacket kettle ladder lantern magnet mirror needle pillow rake
    rope saddle shovel sieve spade sponge stool teapot towel trumpet umbrella vase wheel whistle wrench
""".split()  # noqa: SIM905
ORDER_LINES = 25
# Each tool's name, what it does, and a request that needs it.
TOOLS = (
    ("get_weather", "Gives the forecast for a city.", "Will it rain in Lisbon tomorrow?"),
    ("send_email", "Sends a message to an address.", "Mail this text to my editor."),
    ("convert_currency", "Converts money between currencies.", "How many yen are 40 euros?"),
    ("set_alarm", "Rings at a given time.", "Wake me at half past six."),
    ("save_note", "Stores text for later.", "Keep this so that I can read it later."),
    ("book_table", "Reserves a table at a restaurant.", "Get us a table for four tonight."),
)
MATHS_EXAMPLES = 4
PLANTED_VALUE_COUNT = 14
MIN_RECORD_LINES = 10
SHIPS = ("Albatross", "Corsair", "Halcyon", "Mermaid", "Petrel", "Valiant")
PORTS = ("Antwerp", "Bergen", "Cadiz", "Danzig", "Genoa", "Lisbon", "Naples", "Riga", "Tangier", "Trieste")
NUMBERS = ("none", "one", "two", "three", "four")


class Task(NamedTuple):
    build: Callable[[Draw], Case]
    tokens: int  # of the document, where that can be chosen
    reply_tokens: int
    data: str = "data"  # the option that names its rows
    by_loss: bool = True  # whether the loss of stock's reply is measured too
    shares_documents: bool = False  # whether it can ask several things of one document
    by_score: bool = True
    has_true_reply: bool = False  # then the loss is that of the evidence, which stock may fail to write

    @property
    def figures(self) -> set[str]:
        """What is measured of each reply."""
        return {name for name, is_wanted in (("score", self.by_score), ("loss", self.by_loss)) if is_wanted}


def _list_items(draw: Draw) -> Case:
    items, number = draw.random.sample(GOODS, ORDER_LINES), draw.random.randrange
    lines = (
        f"On May {number(1, 32)} we ordered one {item}, for {number(5, 99)} pounds, from the shop." for item in items
    )
    return ask(draw.wording("list"), "\n".join(lines), answers=[[item] for item in items])


def _maths(draw: Draw) -> Case:
    """Rows have GSM8K's form: the last word of an answer is its result."""
    if len(draw.library.cases) <= MATHS_EXAMPLES:
        raise InputError(f"few-shot maths needs more than {MATHS_EXAMPLES} rows")
    *examples, last = draw.random.sample(draw.library.cases, MATHS_EXAMPLES + 1)
    shown = (f"Question: {case.request}\nAnswer: {re.sub('<<.*?>>', '', case.response)}" for case in examples)
    return ask(f"Question: {last.request}\nAnswer:", "\n\n".join(shown), answers=[last.response.split()[-1:]])


def _tools(draw: Draw) -> Case:
    """The tools are the context that is measured. The user's turn has a text too, which may be grouped."""
    name, _, request = draw.random.choice(TOOLS)
    listed = [{"name": tool, "description": purpose, "parameters": {"input": "string"}} for tool, purpose, _ in TOOLS]
    messages = [
        {"role": "system", "content": 'Reply only with a call of one of these tools, as {"name": …, "input": …}.'},
        {"role": "user", "content": f"{draw.library.passage(draw.tokens, draw.random)}\n\n{request}"},
    ]
    return Case(messages, "\n".join(map(json.dumps, listed)), document_at=0, request=request, answers=[[name]])


def _row(draw: Draw) -> Case:
    if not (cases := [case for case in draw.library.cases if case.messages]):
        raise InputError("the data has no rows with an instruction or messages")
    case = draw.random.choice(cases)
    return replace(case, evidence=case.response or case.document)


def _value(draw: Draw, kind: str) -> Case:
    """Without a length, the records have their usual number of lines."""
    state, lines = draw.random.getstate(), LINES
    if draw.tokens:
        sample = exact_value(kind, draw.random, draw.held_out).document
        lines = max(LINES * draw.tokens // draw.library.count_tokens(sample), MIN_RECORD_LINES)
        draw.random.setstate(state)
    return exact_value(kind, draw.random, draw.held_out, lines, draw.turn)


def _on_a_document(draw: Draw) -> Case:
    """One of a whole document's own questions. No question comes twice until all documents have been drawn."""
    library = draw.library
    if not (documents := [text for text in library.paragraphs if library.count_tokens(text) <= draw.tokens]):
        raise InputError(f"no document has {draw.tokens} tokens or fewer")
    Random(draw.seed).shuffle(documents)
    questions = []
    for document in documents:
        questions.append([case for case in library.cases if case.document == document])
        Random(draw.seed).shuffle(questions[-1])
    starts = range(0, max(map(len, questions)), draw.turns)
    ordered = [case for start in starts for cases in questions for case in cases[start : start + draw.turns]]
    if draw.number >= len(ordered):
        raise InputError(f"the documents of up to {draw.tokens} tokens have only {len(ordered)} questions")
    return ordered[draw.number]


def _with_planted(draw: Draw, facts: list[str]) -> str:
    sentences = split_sentences(draw.library.passage(draw.tokens, draw.random))
    for fact in facts:
        sentences.insert(draw.random.randrange(len(sentences) + 1), fact)
    return " ".join(sentences)


def _two_step(draw: Draw) -> Case:
    """The question names one planted fact, which leads to another."""
    goods, ships = draw.random.sample(GOODS, len(SHIPS)), draw.random.sample(SHIPS, len(SHIPS))
    ports = draw.random.sample(PORTS, len(SHIPS))
    facts = [f"The golden {item} was loaded onto the {ship}." for item, ship in zip(goods, ships, strict=True)]
    facts += [f"The {ship} sailed to {port}." for ship, port in zip(ships, ports, strict=True)]
    asked = draw.turn % len(SHIPS)
    request = f"To which city was the golden {goods[asked]} taken?"
    return ask(request, _with_planted(draw, facts), answers=[[ports[asked]]])


def _count(draw: Draw) -> Case:
    counts = {port: draw.random.randrange(1, len(NUMBERS)) for port in draw.random.sample(PORTS, len(SHIPS))}
    facts = [
        f"A {item} was sent to {port}." for port, count in counts.items() for item in draw.random.sample(GOODS, count)
    ]
    port, count = list(counts.items())[draw.turn % len(counts)]
    request = f"How many things were sent to {port}?"
    return ask(request, _with_planted(draw, facts), answers=[[str(count), NUMBERS[count]]])


def _build_planted_case(draw: Draw) -> Case:
    """One of several five-digit values that are planted in prose."""
    values = {item: draw.random.randrange(10_000, 100_000) for item in draw.random.sample(GOODS, PLANTED_VALUE_COUNT)}
    document = _with_planted(
        draw, [f"The customs stamp on the {item} reads {value}." for item, value in values.items()]
    )
    item, value = list(values.items())[draw.turn % len(values)]
    return ask(f"What does the customs stamp on the {item} read?", document, answers=[[str(value)]])


def _build_table_case(draw: Draw, operation: str) -> Case:
    """A sum, a count or a duplicate, in a small table that follows prose."""
    ports = draw.random.sample(PORTS, 3)
    row_ports, invoices = [*ports * 2, *draw.random.choices(ports, k=3)], draw.random.sample(range(100, 1000), 9)
    rows = [(invoice, port, draw.random.randrange(1, 10)) for invoice, port in zip(invoices, row_ports, strict=True)]
    if operation == "duplicate":
        rows.append(duplicate := draw.random.choice(rows))
    draw.random.shuffle(rows)
    table = "\n".join(["| Invoice | Port | Pounds |", *("| {} | {} | {} |".format(*row) for row in rows)])
    document, port = f"{draw.library.passage(draw.tokens, draw.random)}\n\n{table}", ports[draw.turn % len(ports)]
    amounts = [amount for _, row_port, amount in rows if row_port == port]
    if operation == "sum":
        return ask(f"What is the sum of the pounds invoiced to {port}?", document, answers=[[str(sum(amounts))]])
    if operation == "count":
        forms = [str(len(amounts)), (*NUMBERS, "five")[len(amounts)]]
        return ask(f"How many invoices went to {port}?", document, answers=[forms])
    return ask("Which invoice number appears twice in the table?", document, answers=[[str(duplicate[0])]])


def _copy(draw: Draw) -> Case:
    text = draw.library.passage(draw.tokens, draw.random)
    sentences = split_sentences(text)
    long_ones = [sentence for sentence in sentences if len(sentence.split()) >= 3 * tasks.CUE_WORDS] or sentences
    sentence = [draw.random.choice(long_ones) for _ in range(draw.turn + 1)][-1]
    cue = " ".join(sentence.split()[: tasks.CUE_WORDS])
    return ask(draw.wording("copy").format(cue), text, evidence=sentence)


def _shared(build: Callable[[Draw], Case], tokens: int, reply_tokens: int, **more: Any) -> Task:
    return Task(build, tokens, reply_tokens, shares_documents=True, **more)


TASKS = {
    "questions": Task(tasks.question, 3000, 40, by_loss=False),
    "least-overlap": Task(lambda draw: tasks.question(draw, draw.library.least_overlap), 1000, 40, by_loss=False),
    "two-part": Task(tasks.two_part, 1000, 80, by_loss=False),
    "follow-up": Task(tasks.follow_up, 1000, 40, by_loss=False),
    "languages": Task(tasks.question, 1000, 80, data="languages"),
    "documents": _shared(_on_a_document, 7600, 32, data="documents", by_loss=False),
    "two-step": _shared(_two_step, 2000, 32, by_loss=False),
    "count": _shared(_count, 2000, 24, by_loss=False),
    "planted": _shared(_build_planted_case, 7200, 24, by_loss=False),
    "table-sum": _shared(partial(_build_table_case, operation="sum"), 1000, 32, by_loss=False),
    "table-count": _shared(partial(_build_table_case, operation="count"), 1000, 32, by_loss=False),
    "table-duplicate": Task(partial(_build_table_case, operation="duplicate"), 1000, 32, by_loss=False),
    **{kind: _shared(partial(_value, kind=kind), 0, 40, by_loss=False) for kind in TEMPLATES},
    "copy": _shared(_copy, 2000, 64),
    "quote": _shared(_copy, 2000, 64, by_score=False, has_true_reply=True),
    "summarise": _shared(partial(tasks.whole_text, task="summarise"), 500, 128),
    "rewrite": _shared(partial(tasks.whole_text, task="rewrite"), 500, 384),
    "copy-edit": Task(tasks.copy_edit, 500, 384),
    "list": Task(_list_items, 0, 128),
    "maths": Task(_maths, 0, 96, data="maths"),
    "tools": Task(_tools, 400, 40),
    "rows": Task(_row, 0, 128),
}
