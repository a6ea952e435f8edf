"""Sentence splitting by Unicode's rules (UAX #29), and word n-grams."""

import re
from collections.abc import Iterator

import regex  # a dependency of transformers, so it is available wherever a model directory is loaded

# Patterns for the `regex` module. A script stop ends a sentence even if no space follows, unlike "!" and "?" in a URL.
SCRIPT_STOP = r"(?:(?![!?])\p{SB=STerm})"
# Unicode's Close also contains opening punctuation, which belongs to the next sentence in text without spaces.
# German closes a quotation with an initial quotation mark.
CLOSERS = r"(?:(?![\p{Ps}\p{Pi}])\p{SB=Close}|\p{Pi}(?=\s))*"
TITLES = ("Mr", "Mrs", "Ms", "Dr", "St", "Prof", "vs")

_TERMINATOR = r"[\p{SB=ATerm}\p{SB=STerm}…]"
_PARAGRAPH_SEPARATOR = regex.compile(r"\r\n|[\p{SB=Sep}\p{SB=CR}\p{SB=LF}]")
# SB4, SB5 and SB9 to SB11
_CANDIDATE_BOUNDARY = regex.compile(
    rf"(?:(?P<terminator>{_TERMINATOR})[\p{{SB=Extend}}\p{{SB=Format}}]*{CLOSERS})+(?P<space>\s*)"
    rf"|(?:{_PARAGRAPH_SEPARATOR.pattern})\s*"
)
_FULL_STOP = regex.compile(r"\p{SB=ATerm}")
_LOWERCASE = regex.compile(r"\p{SB=Lower}")  # unlike `str.islower`, it excludes Georgian, which has no sentence case
_CONTINUATION = regex.compile(rf"[\p{{SB=Lower}}\p{{SB=SContinue}}]|{_TERMINATOR}")  # SB8a
_FULL_STOP_CONTINUATION = regex.compile(
    r"(?<=\p{SB=ATerm})\p{SB=Numeric}"  # SB6
    r"|(?<=[\p{SB=Upper}\p{SB=Lower}]\p{SB=ATerm})\p{SB=Upper}"  # SB7
    r"|[^\p{SB=OLetter}\p{SB=Upper}\p{SB=Lower}\p{SB=Sep}\r\n\p{SB=ATerm}\p{SB=STerm}]*+\p{SB=Lower}"  # SB8
)
_ABBREVIATION = regex.compile(
    rf"(?<=\b(?:(?!I)\p{{SB=Upper}}|{'|'.join(TITLES)}|e\.g|i\.e))\.\s|(?<=\b(?:Nos?|Fig|Art|Sec|Vol|pp?))\.\s+\d"
)


def split_by_rules(text: str) -> Iterator[str]:
    """Yield the sentences of `text`, with their trailing whitespace.

    Unicode's rules are tailored in four ways. An ellipsis is a terminator. An ellipsis or an ASCII terminator must be
    followed by whitespace. Initials and common abbreviations do not end a sentence. A lowercase letter continues a
    sentence after any terminator or a single line break, as after a quotation or in wrapped text.
    """
    start = 0
    for candidate in _CANDIDATE_BOUNDARY.finditer(text):
        if _is_boundary(text, candidate):
            yield text[start : candidate.end()]
            start = candidate.end()
    yield text[start:]


def _is_boundary(text: str, candidate: regex.Match) -> bool:
    end, terminator = candidate.end(), candidate["terminator"]
    if line_break_count := len(_PARAGRAPH_SEPARATOR.findall(candidate[0])):
        return line_break_count > 1 or not _LOWERCASE.match(text, end)
    if (terminator in ".!?…" and not candidate["space"]) or _CONTINUATION.match(text, end):
        return False
    if _FULL_STOP.match(terminator):
        return not (
            _FULL_STOP_CONTINUATION.match(text, end) or _ABBREVIATION.match(text, candidate.start("terminator"))
        )
    return True


def lower_words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def three_word_runs(words: list[str]) -> set[tuple[str, ...]]:
    return set(zip(words, words[1:], words[2:], strict=False))
