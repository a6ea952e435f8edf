"""Generates logs, JSON, tables and code, with a question for one value. Training and evaluation share no template."""

import string
from random import Random
from typing import NamedTuple

from longreach.data.cases import Case, ask

LINES = 200


class Template(NamedTuple):
    record: str
    question: str
    reply: str
    header: str = ""


# {key} names the record and {value} is asked for. The other fields distract.
TEMPLATES = {
    "logs": (
        (
            Template(
                "[{time}] {word}: job {key} finished with code {value}",
                "With what code did job {key} finish?",
                "Job {key} finished with code {value}.",
            ),
            Template(
                "{time} WARN host={word} session={key} retries={number} token={value}",
                "Give the token of session {key}.",
                "The token of session {key} is {value}.",
            ),
        ),
        (
            Template(
                "2024-03-18 {time} INFO request_id={key} path=/{word} bytes={value} took={number}ms",
                "What is the bytes value for request_id {key}?",
                "{value}",
            ),
            Template(
                "{time} {word} accepted order {key}, receipt {value}", "Which receipt did order {key} get?", "{value}"
            ),
        ),
    ),
    "json": (
        (
            Template(
                '{{"sku": "{key}", "serial": "{value}", "shelf": {number}}}',
                "What is the serial of sku {key}?",
                "The serial of sku {key} is {value}.",
            ),
            Template(
                '"{key}": {{\n  "owner": "{word}",\n  "port": {number},\n  "pin": "{value}"\n}},',
                "Find the pin for {key}.",
                "The pin for {key} is {value}.",
            ),
            Template(
                '  {{\n    "ticket": {key},\n    "seat": {number},\n    "code": "{value}"\n  }},',
                "Which code has ticket {key}?",
                "Ticket {key} has the code {value}.",
            ),
        ),
        (
            Template(
                '{{"id": "{key}", "team": "{word}", "badge": "{value}"}},', "What is the badge of id {key}?", "{value}"
            ),
            Template(
                '{{\n  "account": "{key}",\n  "region": "{word}",\n  "reference": "{value}"\n}},',
                "Tell me the reference of account {key}",
                "{value}",
            ),
        ),
    ),
    "table": (
        (
            Template(
                "{word}\t{key}\t{number}\t{value}",
                "Which batch does crate {key} belong to?",
                "Crate {key} belongs to batch {value}.",
                "depot\tcrate\tweight\tbatch",
            ),
            Template(
                "{key}; {time}; {value}",
                "Look up the voucher of guest {key}.",
                "The voucher of guest {key} is {value}.",
                "guest; arrival; voucher",
            ),
        ),
        (
            Template(
                "| {key} | {word} | {value} |", "What is the code of part {key}?", "{value}", "| Part | Shelf | Code |"
            ),
            Template("{key},{value},{word}", "What is the pin of member {key}?", "{value}", "member,pin,team"),
        ),
    ),
    "code": (
        (
            Template(
                'const {word}_{key} = "{value}";',
                "What is {word}_{key} set to?",
                "{word}_{key} is set to {value}.",
            ),
            Template(
                'class Rule_{key}:\n    weight = {number}\n    label = "{value}"\n',
                "Which label does Rule_{key} have?",
                "Rule_{key} has the label {value}.",
            ),
        ),
        (
            Template(
                'def get_{word}_{key}():\n    return "{value}"\n', "What does get_{word}_{key} return?", "{value}"
            ),
            Template(
                'register("{key}", timeout={number}, secret="{value}")', "What is the secret for {key}?", "{value}"
            ),
        ),
    ),
}
WORDS = ("alpha", "billing", "cache", "delta", "export", "gateway", "index", "mailer", "north", "queue", "users")


def exact_value(kind: str, random: Random, held_out: bool, lines: int = LINES, turn: int = 0) -> Case:
    """With the same random numbers, each `turn` asks the same records for another value."""
    template = random.choice(TEMPLATES[kind][held_out])
    alphabet = random.choice((string.digits, string.digits + "abcdef", string.digits + string.ascii_uppercase))
    fields = [
        {
            "key": key,
            "value": "".join(random.choices(alphabet, k=6)),
            "word": random.choice(WORDS),
            "number": random.randrange(1000),
            "time": f"09:{number // 60:02}:{number % 60:02}",
        }
        for number, key in enumerate(random.sample(range(10_000, 100_000), lines // len(template.record.split("\n"))))
    ]
    records = [template.header, *(template.record.format(**record) for record in fields)]
    asked = [random.randrange(len(fields)) for _ in range(turn + 1)][-1]
    return ask(
        template.question.format(**fields[asked]),
        "\n".join(records).removeprefix("\n"),
        response=template.reply.format(**fields[asked]),
        answers=[[str(fields[asked]["value"])]],
        is_question=True,
        is_exact=True,
        evidence="\n".join([template.header, *records[max(asked, 1) : asked + 3]]).removeprefix("\n"),
    )
