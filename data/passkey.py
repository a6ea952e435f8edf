"""The passkey task: five digits stand somewhere in a text after a few words, and those words end the text."""

from typing import NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

USUAL_WORDING = "The pass key is"


class Passkey(NamedTuple):
    statement: list[int]
    question: list[int]
    answered: list[int]  # the question, the digits and a full stop

    @property
    def answer(self) -> list[int]:
        return self.answered[len(self.question) : -1]


def draw_passkey(
    tokenizer: PreTrainedTokenizerBase, generator: np.random.Generator, wording: str = USUAL_WORDING
) -> Passkey:
    answered = f"\n{wording} {generator.integers(100_000):05}."
    return Passkey(*tokenizer([f"{answered}\n", f"\n{wording}", answered], add_special_tokens=False).input_ids)
