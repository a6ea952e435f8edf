"""Cuts training windows from a corpus, and draws their positions."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from longreach.common.errors import InputError
from longreach.data.passkey import draw_passkey
from longreach.grouping.model import IGNORED_LABEL
from longreach.train.walsh.facts import QuizWriter

MIN_RECALL_LENGTH = 64
QUIZ_SHARE = 0.85  # of a window, at most
SHORTEST_SKIP = 64
CROWDING = 4  # a skipped token counts as this many, since a few keys understate the rare far ones that mislead
ALIGNED_SHARE = 0.5
REPEAT_SHARES = (0.1, 0.3)  # of a window, that a repeated stretch takes
LIKENESS_WEIGHTS = np.array([1, 1.5, 2, 3, 4])  # of the tokens before a place, the nearest last
GAP = 4  # tokens between lookalikes and their text, so that a skip can fall there


@dataclass(frozen=True)
class WindowSampler:
    """A collator whose examples are numbers. A batch depends on those alone, so a resumed run sees the same data.

    `positions` is one of:
        none: every window starts at position 0.
        offset: a batch starts at one random position, as in the original model.
        skips: a window is several pieces of one text at their true distances, from a random position. Only this shows
            the model two positions that are far apart.
        weighted-skips: as skips, and in attention each piece also stands for the text that is skipped after it. So the
            model learns to single out tokens among as many as a long text has.
    """

    corpus: np.ndarray
    tokenizer: PreTrainedTokenizerBase
    length: int
    max_positions: int
    positions: str
    max_skips: int
    passkey_share: float
    repeat_share: float
    seed: int
    recall_share: float = 0.0
    lookalike_share: float = 0.0

    def __post_init__(self) -> None:
        if self.length > self.max_positions:
            raise InputError(f"a window of {self.length} tokens exceeds the model's {self.max_positions} positions")
        if self.length > len(self.corpus):
            raise InputError(f"a window has {self.length} tokens, but the training text has only {len(self.corpus)}")
        if (self.passkey_share or self.recall_share or self.lookalike_share) and self.length < MIN_RECALL_LENGTH:
            raise InputError(
                f"recall, passkey and lookalike examples need a window of {MIN_RECALL_LENGTH} tokens or more"
            )

    def __call__(self, examples: list[int]) -> dict[str, Tensor]:
        ids, labels, positions, is_text = np.stack([self._window(example) for example in examples], axis=1)
        batch = {"input_ids": ids, "labels": labels}
        if self.positions == "offset":
            generator = np.random.default_rng([self.seed, examples[0], 1])
            batch["position_ids"] = positions + generator.integers(self.max_positions - self.length + 1)
        elif self.positions != "none":
            batch["position_ids"] = positions
        if self.positions == "weighted-skips":
            batch["attention_mask"] = np.stack(list(map(_weighted_mask, positions, is_text)))[:, None]
        return {name: torch.from_numpy(values) for name, values in batch.items()}

    def _window(self, example: int) -> np.ndarray:
        """[4, length]: ids, labels, positions, and 1 for each token of the corpus."""
        generator = np.random.default_rng([self.seed, example])
        inserted, is_scored = np.full(self.length, -1), np.full(self.length, True)
        if generator.random() < self.passkey_share:
            key = draw_passkey(self.tokenizer, generator)
            asked_at = self.length - len(key.answered)
            stated_at = generator.integers(asked_at - len(key.statement) + 1)
            inserted[stated_at : stated_at + len(key.statement)], inserted[asked_at:] = key.statement, key.answered
        elif self.recall_share and generator.random() < self.recall_share:
            inserted, is_scored = self._quiz(generator)
        elif self.lookalike_share and generator.random() < self.lookalike_share:
            inserted, is_scored = self._lookalikes(generator)
        elif generator.random() < self.repeat_share:
            # A short window seldom repeats itself as a long text does, and the model would forget how to copy.
            size = int(self.length * generator.uniform(*REPEAT_SHARES))
            first, second = np.sort(generator.integers(self.length - 2 * size + 1, size=2)) + np.array([0, size])
            start = generator.integers(len(self.corpus) - size)
            inserted[first : first + size] = inserted[second : second + size] = self.corpus[start : start + size]

        skips, offset = np.zeros(self.length, dtype=np.int64), 0
        if self.positions.endswith("skips"):
            # Never inside what was inserted, which would lose its order.
            places = np.flatnonzero((inserted[1:] < 0) | (inserted[:-1] < 0)) + 1
            count = min(int(generator.integers(self.max_skips + 1)), len(places))
            places = np.sort(generator.choice(places, count, replace=False))
            skips[places] = self._skip_lengths(np.diff(places, prepend=0), generator)
            offset = int(generator.integers(self.max_positions - self.length - skips.sum() + 1))
        distances = np.arange(self.length) + skips.cumsum()
        text = self.corpus[generator.integers(len(self.corpus) - distances[-1]) + distances]
        ids = np.where(inserted < 0, text, inserted)
        # The token after a skip does not follow from the one before it.
        return np.stack([ids, np.where(is_scored & (skips == 0), ids, IGNORED_LABEL), offset + distances, inserted < 0])

    def _quiz(self, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Facts and then questions, at random places with -1 between them; and which tokens can be foreseen."""
        quiz = QuizWriter(self.corpus, self.tokenizer, generator).write(int(QUIZ_SHARE * self.length))
        parts = quiz.stated + quiz.asked
        text_before = np.sort(generator.integers(self.length - sum(map(len, parts)) + 1, size=len(parts)))
        inserted, is_scored, taken = np.full(self.length, -1), np.full(self.length, True), 0
        for number, part in enumerate(parts):
            start = text_before[number] + taken
            stop, taken = start + len(part), taken + len(part)
            inserted[start:stop], is_scored[start : stop + 1] = part, False
            if number >= len(quiz.stated):
                is_scored[start + 2 : stop] = True  # its first tokens only say which fact is asked for
        return inserted, is_scored

    def _lookalikes(self, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """A text, after the phrases that are most like its own among all that a long context would hold.

        Such a match is mostly chance, and what follows it misleads. A short window shows too few of them.
        """
        size, half = len(LIKENESS_WEIGHTS) + 1, self.length // 2
        count, reach = (half - GAP) // size, min(self.max_positions, len(self.corpus)) - half
        start = generator.integers(reach, len(self.corpus) - half + 1)
        earlier = np.lib.stride_tricks.sliding_window_view(self.corpus[start - reach : start], size)
        text = self.corpus[start : start + half]
        phrases = text[-count * size :].reshape(count, size)
        likeness = (earlier[:, :-1] == phrases[:, None, :-1]) @ LIKENESS_WEIGHTS
        found = earlier[(likeness + generator.random(len(earlier))).argmax(1)]

        inserted, is_scored = np.full(self.length, -1), np.full(self.length, False)
        inserted[: count * size], inserted[-half:] = generator.permutation(found).flatten(), text
        # Only a phrase's last token, which had no part in the choice.
        is_scored[-count * size :][size - 1 :: size] = True
        return inserted, is_scored

    def _skip_lengths(self, pieces: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        """The skip after each piece of these lengths. Each order of magnitude is as likely as another."""
        room = min(self.max_positions, len(self.corpus)) - self.length
        lengths = np.exp(generator.uniform(np.log(SHORTEST_SKIP), np.log(max(room, SHORTEST_SKIP)), len(pieces)))
        lengths *= min(room / max(lengths.sum(), 1), 1)
        # Positions that are a power of two apart have nearly the same code, so they are the hardest to tell apart.
        aligned = (2 ** np.floor(np.log2(lengths + pieces)) - pieces).clip(min=0)
        return np.where(generator.random(len(pieces)) < ALIGNED_SHARE, aligned, lengths).astype(np.int64)


def _weighted_mask(positions: np.ndarray, is_text: np.ndarray) -> np.ndarray:
    """[T, T] to add to attention scores: the keys of an earlier piece share the weight of the text that it covers."""
    piece = np.cumsum(np.diff(positions, prepend=positions[0]) > 1)
    covered = np.bincount(piece, 1 + CROWDING * (np.diff(positions, append=positions[-1] + 1) - 1))
    log_weight = np.log(covered / np.bincount(piece))[piece] * is_text  # an insertion stands for itself alone
    mask = np.where(piece[:, None] > piece, log_weight, 0)
    return np.where(np.tri(len(positions), dtype=bool), mask, -np.inf).astype(np.float32)
