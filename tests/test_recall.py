"""The facts that teach recall, and the tasks that measure it."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from samples import EXCERPT

from longreach.data.tokens import tokenize_corpus
from longreach.evals.walsh.recall import TASKS, mean_recall, measure_recall
from longreach.train.walsh.facts import Quiz, QuizWriter
from longreach.train.walsh.windows import WindowSampler


@pytest.fixture(scope="module")
def corpus(small_tokenizer):
    return tokenize_corpus([EXCERPT], small_tokenizer)


@pytest.mark.parametrize("room", [0, 50, 250])
def test_a_quiz_fits_its_room_and_asks_only_what_it_stated(small_tokenizer, corpus, room):
    writer = QuizWriter(corpus, small_tokenizer, np.random.default_rng(0))
    quizzes = [writer.write(room) for _ in range(200)]
    for stated, asked in quizzes:
        assert sum(map(len, stated + asked)) <= room
        assert all(stated.count(fact) == 1 for fact in asked)
    assert any(quiz.asked for quiz in quizzes) == (room > 0)


def test_quizzes_have_no_template_and_some_keys_differ_in_one_word(small_tokenizer, corpus):
    writer = QuizWriter(corpus, small_tokenizer, np.random.default_rng(0))
    asked = [[small_tokenizer.decode(fact).split() for fact in writer.write(400).asked] for _ in range(300)]
    assert set(map(len, asked)) == {1, 2, 3}
    assert Counter(tuple(facts[0][:2]) for facts in asked).most_common(1)[0][1] < 10
    assert {facts[0][-1].rstrip(".,").isdigit() for facts in asked} == {True, False}
    pairs = [facts[:2] for facts in asked if len(facts) > 1 and len(facts[0]) == len(facts[1]) > 4]
    assert sum(sum(map(str.__ne__, first[:-1], second[:-1])) == 1 for first, second in pairs) > 20


def test_a_window_scores_the_questions_and_not_the_statements(small_tokenizer, monkeypatch):
    first, second = [1, 2, 3, 4, 5], [6, 7, 8, 9]
    monkeypatch.setattr(QuizWriter, "write", lambda *_: Quiz([first, second], [first]))
    sampler = WindowSampler(np.arange(1000, 9000), small_tokenizer, 64, 512, "skips", 4, 0, 0, 0, recall_share=1)
    for ids, labels, positions in zip(*sampler(list(range(50))).values(), strict=True):
        inserted = ids < 1000
        assert ids[inserted].tolist() == first + second + first
        assert labels[inserted].tolist() == [-100] * 11 + first[2:]
        assert (positions.diff()[inserted[1:] & inserted[:-1]] == 1).all()


class Copier:
    """Goes on as the latest match of the last `matched` tokens did, among the last `window`."""

    device = "cpu"

    def __init__(self, matched, window):
        self.matched, self.window = matched, window

    def __call__(self, batch, logits_to_keep, **_):
        stops = range(batch.shape[1] - logits_to_keep + 1, batch.shape[1] + 1)
        guesses = [[self.guess(row[:stop][-self.window :]) for stop in stops] for row in batch.tolist()]
        return SimpleNamespace(logits=torch.nn.functional.one_hot(torch.tensor(guesses)))

    def guess(self, ids):
        def match(stop):
            return sum(np.cumprod([a == b for a, b in zip(ids[:stop][::-1][: self.matched], ids[::-1], strict=False)]))

        return ids[max(range(len(ids) - 1, 0, -1), key=match)]


def recall(copier, tokenizer, corpus, task, depth, length=256):
    return measure_recall(copier, tokenizer, torch.from_numpy(corpus), task, length, depth, trials=8)


@pytest.mark.parametrize("task", TASKS)
def test_matching_and_copying_solves_each_task_if_the_key_is_in_view(small_tokenizer, corpus, task):
    assert recall(Copier(40, window=256), small_tokenizer, corpus, task, depth=0)["recall"] == 1
    far, near = (recall(Copier(40, window=80), small_tokenizer, corpus, task, depth) for depth in (0, 1))
    assert (far["recall"], near["recall"]) == (0, 1)
    assert near["distance"] < 80 < far["distance"]
    assert mean_recall([far, near], training_length=80) == 0
    assert mean_recall([far, near], training_length=256) == 0.5


def test_decoys_mislead_a_short_match_and_need_room(small_tokenizer, corpus):
    copier = Copier(4, window=256)
    alone, among = (recall(copier, small_tokenizer, corpus, task, depth=0)["recall"] for task in ("one_key", "decoys"))
    assert among < 0.5 < alone
    assert recall(copier, small_tokenizer, corpus, "decoys", depth=0, length=64) is None
