"""Scores a reply, and gives means their confidence intervals."""

import re
import string
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
from rapidfuzz.distance import LCSseq

from longreach.common.sentences import lower_words, three_word_runs
from longreach.data.cases import Case
from longreach.data.words import FUNCTION_WORDS

RESAMPLES = 2000
COPIED_ROUGE = 0.7
SPACES_FOR_PUNCTUATION = str.maketrans(string.punctuation, " " * len(string.punctuation))


def score(reply: str, case: Case) -> float:
    """The share of the answers that the reply has. Without answers, how much of the reference it brings back."""
    if case.answers:
        is_right = has_half_of_answer if case.accepts_paraphrase else contains_answer
        return sum(is_right(reply, forms) for forms in case.answers) / len(case.answers)
    return word_pair_overlap(reply, case.evidence)


def _words(text: str) -> list[str]:
    return [word for word in text.lower().translate(SPACES_FOR_PUNCTUATION).split() if word not in ("a", "an", "the")]


def contains_answer(reply: str, answers: list[str]) -> bool:
    """Ignores case, punctuation and articles, as SQuAD's scoring does. An answer must not be part of a longer word."""
    forms = filter(None, (" ".join(_words(answer)) for answer in answers))
    return any(re.search(rf"(?<![a-z0-9]){re.escape(form)}(?![a-z0-9])", " ".join(_words(reply))) for form in forms)


def has_half_of_answer(reply: str, answers: list[str]) -> bool:
    """Whether the reply has at least half of the content words of some answer."""
    for answer in answers:
        words = set(_words(answer)) - FUNCTION_WORDS or set(_words(answer))
        if words and 2 * len(words & set(_words(reply))) >= len(words):
            return True
    return False


def word_pair_overlap(reply: str, reference: str) -> float:
    """The F1 of word pairs, as in ROUGE-2."""
    ours, theirs = (Counter(pairwise(_words(text))) for text in (reply, reference))
    return 2 * (ours & theirs).total() / max(ours.total() + theirs.total(), 1)


def rouge_l(sentence: str, reference: str) -> float:
    """The F1 of the longest common subsequence of words (Lin, 2004)."""
    ours, theirs = lower_words(sentence), lower_words(reference)
    return 2 * LCSseq.similarity(ours, theirs) / max(len(ours) + len(theirs), 1)


def is_mostly_copied(sentence: str, context: list[str]) -> bool:
    """If most of its runs of three words are in the context, or it is nearly one of the context's sentences."""
    ours, theirs = (three_word_runs(lower_words(text)) for text in (sentence, " ".join(context)))
    return 2 * len(ours & theirs) > len(ours) or any(rouge_l(sentence, other) >= COPIED_ROUGE for other in context)


def estimate(statistic: Callable[..., np.ndarray], *columns: Sequence[float]) -> dict[str, float | None]:
    """A function of the columns' means, with its 95% interval by paired bootstrap. None stands for no finite value."""
    count = min(map(len, columns))
    table = np.array([column[:count] for column in columns])
    resampled = table[:, np.random.default_rng(0).integers(count, size=(RESAMPLES, count))].mean(-1)
    with np.errstate(divide="ignore", invalid="ignore"):
        values = [statistic(*table.mean(1)), *np.quantile(statistic(*resampled), [0.025, 0.975], method="nearest")]
    rounded = (round(float(value), 4) if np.isfinite(value) else None for value in values)
    return dict(zip(("value", "low", "high"), rounded, strict=True))


def show_figure(figure: float | dict[str, float | None]) -> str:
    if not isinstance(figure, dict):
        return f"{figure:g}"
    return "{} ({} to {})".format(*("-" if value is None else f"{value:.3g}" for value in figure.values()))
