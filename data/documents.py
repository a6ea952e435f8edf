"""Reads whole documents that come with their own questions, as FairytaleQA's stories and COVID-QA's papers do."""

from longreach.common.errors import InputError
from longreach.data.cases import Case, ask
from longreach.data.messages import as_text
from longreach.data.rows import read_rows

TRAINING_SPLIT = "train"


def read_document_cases(sources: list[str], split: str) -> list[Case]:
    """A row has `document` and `questions`, each with `question` and `answers`. Training rows are left out."""
    cases = []
    for place, values in (row for source in sources for row in read_rows(source, split)):
        if values.get("split") == TRAINING_SPLIT and split != TRAINING_SPLIT:
            continue
        document, questions = values.get("document"), values.get("questions") or []
        if not (isinstance(document, str) and isinstance(questions, list) and all(map(_is_question, questions))):
            raise InputError(f'{place}: expected a document, and questions as [{{"question": …, "answers": […]}}]')
        document = as_text(document, f"{place}: document")
        for asked in questions:
            cases.append(ask(asked["question"], document, answers=[asked["answers"]], accepts_paraphrase=True))
    if not cases:
        raise InputError(f"{', '.join(sources)} has no questions outside its training split")
    return cases


def _is_question(asked: object) -> bool:
    if not (isinstance(asked, dict) and isinstance(answers := asked.get("answers"), list) and answers):
        return False
    return all(isinstance(text, str) and text.strip() for text in (asked.get("question"), *answers))
