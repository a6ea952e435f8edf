"""Paragraphs and questions about them, from which documents of any length are drawn."""

import re
from collections.abc import Iterable
from functools import cached_property
from random import Random

from transformers import PreTrainedTokenizerBase

from longreach.common.errors import InputError
from longreach.common.sentences import split_by_rules
from longreach.data.cases import Case

CLAUSE_WORDS = 24


def split_sentences(text: str) -> list[str]:
    """Every line ends one too, as logs and code need."""
    return [part.rstrip() for line in text.split("\n") for part in split_by_rules(line) if part.strip()]


def answer_sentence(question: Case) -> str:
    """The sentence that holds the answer. Of several, the one that is most like the question."""
    holders = [part for part in split_sentences(question.document) if question.answers[0][0] in part]
    return max(holders, key=lambda part: _overlap(question.request, part), default=question.answers[0][0]).strip()


def answer_clause(question: Case) -> str:
    """That sentence, without the clauses farthest from the answer if it is long."""
    sentence = answer_sentence(question)
    before, answer, after = sentence.partition(question.answers[0][0])
    earlier, later = re.split(r"(?<=[,;:] )", before), re.split(r"(?=[,;:] )", after)
    while len("".join(earlier + later).split()) > CLAUSE_WORDS and len(earlier + later) > 2:
        if len(later) > 1:
            later.pop()
        else:
            earlier.pop(0)
    clause = "".join([*earlier, answer, *later])
    return sentence if clause == sentence else f"{clause[0].upper()}{clause[1:].rstrip('.')}."


def _overlap(request: str, sentence: str) -> float:
    """The share of the request's longer words that the sentence has."""
    asked, found = (set(re.findall(r"\w{4,}", text.lower())) for text in (request, sentence))
    return len(asked & found) / max(len(asked), 1)


class Library:
    def __init__(self, cases: Iterable[Case], tokenizer: PreTrainedTokenizerBase) -> None:
        self.cases, self.tokenizer = list(cases), tokenizer
        self.paragraphs = list(dict.fromkeys(case.document for case in self.cases if case.document))
        self.numbers = {paragraph: number for number, paragraph in enumerate(self.paragraphs)}
        self._lengths: dict[str, int] = {}

    @cached_property
    def questions(self) -> list[Case]:
        if not (questions := [case for case in self.cases if case.answers and case.document]):
            raise InputError("the data has no rows with a context, a question and answers")
        return questions

    @cached_property
    def least_overlap(self) -> list[Case]:
        """The quarter of the questions that share the fewest words with their answer's sentence."""
        ranked = sorted(self.questions, key=lambda question: _overlap(question.request, answer_sentence(question)))
        return ranked[: max(len(ranked) // 4, 1)]

    def around(self, paragraph: str, tokens: int, random: Random) -> list[str]:
        """The paragraph at a random depth among its neighbours in the data, which share its subject."""
        first = last = self.numbers[paragraph]
        depth, length = random.random(), self._length(first)
        while length < tokens:
            if last - first + 1 == len(self.paragraphs):
                raise InputError(f"documents of {tokens} tokens were asked for, but the data has {length} in all")
            if last == len(self.paragraphs) - 1 or (first > 0 and random.random() < depth):
                length += self._length(first := first - 1)
            else:
                length += self._length(last := last + 1)
        return self.paragraphs[first : last + 1]

    def passage(self, tokens: int, random: Random) -> str:
        """Running text, which stops at the first end of a sentence after `tokens` tokens."""
        if not self.paragraphs:
            raise InputError("the data has no context or text")
        text, stop = "\n\n".join(self.around(random.choice(self.paragraphs), tokens, random)), 0
        for sentence in split_sentences(text):
            stop = text.index(sentence, stop) + len(sentence)
            if (tokens := tokens - self.count_tokens(sentence)) <= 0:
                break
        return text[:stop]

    def _length(self, number: int) -> int:
        return self.count_tokens(self.paragraphs[number])

    def count_tokens(self, text: str) -> int:
        if text not in self._lengths:
            self._lengths[text] = len(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))
        return self._lengths[text]
