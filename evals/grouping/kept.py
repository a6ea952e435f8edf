"""How often a question's answer is among the text that a method gives the model word for word. No reply is written."""

from typing import Any

from tqdm import tqdm

from longreach.common.errors import InputError
from longreach.data.cases import Case
from longreach.data.scores import estimate
from longreach.evals.grouping.methods import Readers, view_of

MAX_OCCURRENCES = 3  # a commoner answer would be kept by chance


def report_kept(readers: Readers, cases: list[Case], methods: list[str]) -> dict[str, dict[str, Any]]:
    if not (scored := [(case, answers) for case in cases if (answers := _rare_answers(case))]):
        raise InputError(f"no answer stands in its document, word for word, from 1 to {MAX_OCCURRENCES} times")
    kept: dict[str, list[float]] = {method: [] for method in methods}
    for case, answers in tqdm(scored, disable=None):
        for method in methods:
            text = _given_text(readers, method, case)
            kept[method].append(any(answer in text for answer in answers))
    return {method: {"cases": len(scored), "kept": estimate(lambda mean: mean, kept[method])} for method in methods}


def _rare_answers(case: Case) -> list[str]:
    document, request = _plain(case.document), _plain(case.request)
    forms = [_plain(form) for forms in case.answers for form in forms]
    return [form for form in forms if 1 <= document.count(form) <= MAX_OCCURRENCES and form not in request]


def _given_text(readers: Readers, method: str, case: Case) -> str:
    ids, ratio, _ = view_of(readers, method, case)
    folded = readers.model.group(ids, group_ratio=ratio, known_vectors=readers.model_vectors).folded
    # A bar for each folded token, so that no answer is found across a gap.
    (bar,) = readers.tokenizer.encode("|", add_special_tokens=False)[-1:]
    return _plain(readers.tokenizer.decode(ids.masked_fill(folded, bar)[0], clean_up_tokenization_spaces=False))


def _plain(text: str) -> str:
    return " ".join(text.lower().split())
