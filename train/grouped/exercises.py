"""The mix of training examples that is built from plain text and from questions about paragraphs."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from random import Random

from longreach.data import tasks
from longreach.data.cases import Case
from longreach.data.library import Library
from longreach.data.records import TEMPLATES, exact_value
from longreach.data.tasks import Draw

RECORD_LINES = (5, 18)


def _guided(build: Callable[[Draw], Case], draw: Draw) -> Case:
    """The teacher reads only the answer's sentence. A student that is taught to quote it quotes the wrong one."""
    case = build(draw)
    return replace(case, evidence=case.response, response="", is_exact=False)


def _value(draw: Draw) -> Case:
    return exact_value(
        draw.random.choice(sorted(TEMPLATES)), draw.random, draw.held_out, draw.random.randint(*RECORD_LINES)
    )


def _copy_records(draw: Draw) -> Case:
    return tasks.copy_passage(draw, _value(draw).document)


# Each builder, its weight, and its documents' least and most tokens. Most are short, since what is learned on them
# carries over. Half ask for the text back, which supervises every group that they touch; without the teacher's half,
# summaries collapse.
QUESTIONS: list[tuple[Callable[[Draw], Case], int, int, int]] = [
    (partial(_guided, tasks.question), 21, 100, 400),
    (partial(_guided, tasks.question), 2, 800, 2500),
    (partial(_guided, tasks.two_part), 1, 200, 600),
    (partial(_guided, tasks.follow_up), 1, 200, 600),
]
OTHERS: list[tuple[Callable[[Draw], Case], int, int, int]] = [
    (tasks.copy_passage, 32, 120, 400),
    (tasks.copy_passage, 4, 500, 1200),
    (tasks.copy_passage, 1, 1500, 4000),
    (_copy_records, 5, 0, 0),
    (_value, 8, 0, 0),
    (partial(tasks.whole_text, task="summarise"), 15, 100, 400),
    (partial(tasks.whole_text, task="summarise"), 4, 500, 1200),
    (partial(tasks.whole_text, task="rewrite"), 3, 80, 200),
    (partial(tasks.whole_text, task="list"), 2, 80, 300),
    (tasks.copy_edit, 1, 80, 200),
]


def build_exercises(library: Library, count: int, seed: int) -> list[Case]:
    has_questions = any(case.answers and case.document for case in library.cases)
    kinds = OTHERS + QUESTIONS if has_questions else OTHERS
    exercises = []
    for number in range(count):
        random = Random(f"exercise {seed} {number}")
        build, _, least, most = random.choices(kinds, [weight for _, weight, *_ in kinds])[0]
        exercises.append(build(Draw(library, random, random.randint(least, most), held_out=False)))
    return exercises
