"""Cuts text into concepts: sentences, and pieces of those that are too long."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ..common.errors import InputError
from ..common.sentences import split_by_rules

SAT_MODEL, SAT_TOKENIZER, SAT_THRESHOLD = "sat-1l-sm", "FacebookAI/xlm-roberta-base", 0.05

# Where a long sentence is best cut, from the best down.
_CUTS = tuple(map(re.compile, (r"[;:—]\s|[；：]", r",\s|[，、]", r"\s", r".")))


def split_by_sat(text: str) -> Iterator[str]:
    """Segment any Text (Frohmann et al., 2024). It ends a sentence at every line's end, so wrapped lines are joined."""
    paragraphs = (" ".join(paragraph.split()) for paragraph in re.split(r"\n\s*\n", text))
    return iter(_load_sat().split("\n".join(filter(None, paragraphs)), threshold=SAT_THRESHOLD))


@functools.cache
def _load_sat() -> Any:
    try:  # transformers demands any import of remote code that is not in a `try`
        import onnxruntime  # noqa: F401
        from wtpsplit import SaT
    except ImportError as error:
        raise InputError('the splitter "sat" needs wtpsplit: pip install "wtpsplit[onnx-cpu]"') from error
    # Its torch model is built from the insides of transformers' XLM-R, which change from release to release.
    return SaT(SAT_MODEL, SAT_TOKENIZER, ort_providers=["CPUExecutionProvider"])


SPLITTERS = {"rules": split_by_rules, "sat": split_by_sat}


def split_to_fit(sentences: Iterable[str], fit: Callable[[list[str]], list[bool]]) -> list[str]:
    """Halves each until its pieces fit. Only white space is lost: each run of it becomes one space."""
    pieces = [" ".join(sentence.split()) for sentence in sentences if sentence.strip()]
    fitting: set[str] = set()
    # All are tried at once, since a tokenizer takes longer to start than to read a sentence.
    while untried := list(set(pieces) - fitting):
        fitting.update(piece for piece, fits in zip(untried, fit(untried), strict=True) if fits or len(piece) == 1)
        pieces = [part for piece in pieces for part in ([piece] if piece in fitting else _halves(piece))]
    return pieces


def _halves(sentence: str) -> tuple[str, str]:
    quarter = len(sentence) // 4
    for pattern in _CUTS:
        if cuts := [cut.end() for cut in pattern.finditer(sentence, quarter, len(sentence) - quarter - 1)]:
            break
    middle = min(cuts, key=lambda cut: abs(2 * cut - len(sentence)))
    return sentence[:middle].strip(), sentence[middle:].strip()
