"""Makes up facts to state and ask for, so varied that only matching and copying can answer.

A fact is a wording and a value. Wordings are cut from the corpus, so there is no template to learn.
"""

import re
import string
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

MAX_FACTS = 4
MAX_WORDS = 8  # of a wording
LOOKALIKE_SHARE = 0.7  # of the further facts, which differ from the first in one word
ECHO_SHARE = 0.5
SOURCE_TOKENS = 64
# What is listed more than once is drawn more often.
LEADS = ("\n", "\n", "\n", " ")
ENDS = (".\n", ".\n", ".\n", ".", "\n", ",")
ALPHABETS = (*[string.digits] * 4, string.ascii_uppercase + string.digits, "")  # the last stands for words
VALUE_LENGTHS = (3, 8)


class Quiz(NamedTuple):
    stated: list[list[int]]
    asked: list[list[int]]  # some of those again


@dataclass(frozen=True)
class QuizWriter:
    corpus: np.ndarray
    tokenizer: PreTrainedTokenizerBase
    generator: np.random.Generator

    def write(self, room: int) -> Quiz:
        """In at most `room` tokens. It is empty if not even one fact fits twice."""
        spare = self._words()
        wordings = self._wordings(spare)
        lead, end, alphabet = self._pick(LEADS), self._pick(ENDS), self._pick(ALPHABETS)
        texts = [f"{lead}{' '.join(words)} {self._value(alphabet, spare)}{end}" for words in wordings]
        # A long text often has a wording's last words by chance, with no value after them.
        echo = " " + " ".join(wordings[0][1:][-self.generator.integers(1, 3) :])
        *facts, echo_ids = self.tokenizer([*texts, echo], add_special_tokens=False).input_ids

        quiz = Quiz([], [])
        for fact in facts:
            # The first is asked for at once, so that it is sure of its room.
            if (size := len(fact) * (1 if quiz.stated else 2)) > room:
                break
            quiz.stated.append(fact)
            room -= size
        quiz.asked.extend(quiz.stated[:1])
        # One is never asked for, or the last answer would be the value that is left.
        for fact in quiz.stated[1:-1]:
            if len(fact) <= room:
                quiz.asked.append(fact)
                room -= len(fact)
        if len(echo_ids) <= room and self.generator.random() < ECHO_SHARE:
            quiz.stated.append(echo_ids)
        self.generator.shuffle(quiz.stated)
        self.generator.shuffle(quiz.asked)
        return quiz

    def _wordings(self, spare: list[str]) -> list[tuple[str, ...]]:
        first = self._wording()
        wordings, place = [first], self.generator.integers(len(first))
        for _ in range(self.generator.integers(MAX_FACTS)):
            lookalike = (*first[:place], self._long_word(spare), *first[place + 1 :])
            wordings.append(lookalike if self.generator.random() < LOOKALIKE_SHARE else self._wording())
        self.generator.shuffle(wordings)  # or the one that reads best would be the one that is asked for
        return list(dict.fromkeys(wordings))

    def _wording(self) -> tuple[str, ...]:
        first, *rest = self._words()[: self.generator.integers(2, MAX_WORDS + 1)]
        return self._pick([first, first.title()]), *rest

    def _value(self, alphabet: str, spare: list[str]) -> str:
        if not alphabet:
            return " ".join(self._long_word(spare) for _ in range(self.generator.integers(1, 3)))
        length = self.generator.integers(*VALUE_LENGTHS)
        return "".join(alphabet[index] for index in self.generator.integers(len(alphabet), size=length))

    def _words(self) -> list[str]:
        """A run of the corpus's words, but for the first, which may be cut."""
        start = self.generator.integers(max(len(self.corpus) - SOURCE_TOKENS, 1))
        text = self.tokenizer.decode(self.corpus[start : start + SOURCE_TOKENS].tolist(), skip_special_tokens=True)
        return re.findall(r"\w+:?", text)[1:] or [text]

    def _long_word(self, words: list[str]) -> str:
        """Keys differ in their names and nouns, which are longer than most words."""
        return max(self._pick(words), self._pick(words), key=len)

    def _pick(self, choices: Sequence[str]) -> str:
        return choices[int(self.generator.integers(len(choices)))]
