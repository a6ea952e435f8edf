import json
import shutil
from itertools import combinations, pairwise
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from samples import CHECKPOINTS, EXCERPT, killed_after, launch_twice, run, tiny_lcm, write_rows, write_stock_folder
from transformers import AutoModelForCausalLM, AutoTokenizer

from longreach.data.scores import is_mostly_copied, rouge_l
from longreach.evals.lcm.concepts import Contender, Predictions, measure_continuations, measure_predictions
from longreach.evals.lcm.judge import Judge
from longreach.modeling_lcm import END_OF_TEXT, LCMModel
from longreach.store.families import load_concept_model
from longreach.train.lcm import prepare
from longreach.train.lcm.concepts import PreparedConcepts
from longreach.train.lcm.meanings import _agreement, _turned_to_the_codec, fit_meanings

STORIES = [text for text in EXCERPT.split("\n\n") if 300 < len(text) < 700][:10]
SMALL = ["--width", 16, "--layers", 1, "--heads", 2, "--steps", 4, "--save-steps", 2, "--batch-size", 2]


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    work = tmp_path_factory.mktemp("lcm")
    data = ["--data", write_rows(work / "stories.jsonl", [{"text": text} for text in STORIES])]
    write_stock_folder(work / "judge", "llama")
    assert run("train", "codec", work / "codec", *data, *SMALL, "--vocab-size", 400, "--teacher", work / "judge") == 0
    assert run("prepare", "lcm", work / "codec", work / "prepared", *data, "--max-concepts", 5) == 0
    assert run("train", "lcm", work / "run", "--prepared", work / "prepared", *SMALL) == 0
    return work


def test_prepared_passages_hold_every_step_once(work):
    codec, data = load_concept_model(str(work / "codec")), PreparedConcepts(work / "prepared", 1024)
    steps = [step for text in STORIES for step in pairwise([*codec.split_into_concepts(text), END_OF_TEXT])]
    assert [step for _, sentences in data for step in pairwise(sentences)] == steps
    assert isinstance(data.vectors, np.memmap)
    for vectors, sentences in data:
        assert len(sentences) <= 5
        torch.testing.assert_close(vectors, codec.encode(sentences), atol=1e-3, rtol=0)


def test_a_codec_encodes_in_mixed_precision(work):
    """As it trains on a GPU."""
    codec = load_concept_model(str(work / "codec")).codec
    ids = codec.tokenize(["It rained.", "So we left the town."])
    with torch.autocast("cpu", torch.bfloat16):
        mixed = codec.encode(ids)
        assert codec.token_loss(mixed, ids).isfinite()
    assert torch.cosine_similarity(mixed, codec.encode(ids)).min() > 0.999


def test_a_killed_run_resumes_to_the_same_weights(work, tmp_path):
    command = ["train", "lcm", tmp_path, "--prepared", work / "prepared", *SMALL]
    with killed_after(3):
        assert run(*command) == 130
    assert run(*command, "--resume") == 0
    weights = [load_file(folder / "checkpoint-4/model.safetensors") for folder in (work / "run", tmp_path)]
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_a_killed_preparation_goes_on_from_its_last_whole_batch(work, tmp_path, monkeypatch):
    command = ["prepare", "lcm", work / "codec", tmp_path, "--data", work / "stories.jsonl", "--max-concepts", 5]
    embedded, encode = [], LCMModel.encode

    def encode_or_die(model, sentences):
        embedded.append(len(sentences))
        if len(embedded) == 4:
            raise KeyboardInterrupt
        return encode(model, sentences)

    monkeypatch.setattr(prepare, "SENTENCES_AT_ONCE", 8)
    monkeypatch.setattr(LCMModel, "encode", encode_or_die)
    assert run(*command) == 130
    with (tmp_path / "vectors.bin").open("ab") as vectors:
        vectors.write(b"half a batch")
    assert run(*command) == run(*command[:-1], 6, "--resume") == 1
    assert run(*command, "--resume") == 0
    whole, resumed = (PreparedConcepts(folder, 1024) for folder in (work / "prepared", tmp_path))
    assert sum(embedded[5:]) == len(whole.vectors) - 2 * 8
    assert [passage for _, passage in resumed] == [passage for _, passage in whole]
    np.testing.assert_allclose(resumed.vectors, whole.vectors, atol=1e-3)


def test_the_shipped_model_can_be_fine_tuned(work, tmp_path, capsys):
    shipped, data = CHECKPOINTS / "lcm-small", ["--data", work / "stories.jsonl"]
    brief = ["--init", shipped, "--steps", 3, "--batch-size", 2, "--learning-rate", 1e-4]
    assert run("prepare", "lcm", shipped, tmp_path / "prepared", *data) == 0
    assert run("train", "lcm", tmp_path / "lcm", "--prepared", tmp_path / "prepared", *brief) == 0
    assert run("train", "codec", tmp_path / "codec", *data, "--teacher", work / "judge", *brief) == 0
    before, lcm, codec = (load_concept_model(str(path)) for path in (shipped, tmp_path / "lcm", tmp_path / "codec"))

    def moved(part, trained):
        pairs = zip(*(getattr(model, part).state_dict().values() for model in (before, trained)), strict=True)
        return max(float((old.float() - new.float()).abs().max()) for old, new in pairs)

    assert moved("codec", lcm) == moved("normaliser", lcm) == 0
    assert 0 < moved("predictor", lcm) < 0.01
    assert 0 < moved("codec", codec) < 0.01
    assert codec.decode(codec.encode(["It rained."])) == ["It rained."]
    assert codec.predictor is None

    for init, cause in ((shipped, "another codec's vectors"), (work / "codec", "only a codec")):
        assert run("train", "lcm", tmp_path / "other", "--prepared", work / "prepared", "--init", init) == 1
        assert cause in capsys.readouterr().err


def test_training_prepares_its_data_if_it_is_given_a_codec(work, tmp_path, capsys):
    command = ["train", "lcm", tmp_path / "run", "--prepared", tmp_path / "prepared", *SMALL, "--max-concepts", 5]
    command += ["--data", work / "stories.jsonl"]
    assert run(*command) == 1
    assert "both --codec and --data" in capsys.readouterr().err
    assert run(*command, "--codec", work / "codec") == run(*command, "--codec", work / "codec", "--resume") == 0
    weights = [load_file(folder / "run/checkpoint-4/model.safetensors") for folder in (work, tmp_path)]
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_agreement_is_the_correlation_of_cosines():
    ours, theirs = torch.nn.functional.normalize(
        torch.randn(2, 6, 5, generator=torch.Generator().manual_seed(0)), dim=2
    )
    pairs = list(combinations(range(6), 2))
    expected = np.corrcoef([[vectors[a] @ vectors[b] for a, b in pairs] for vectors in (ours, theirs)])[0, 1]
    assert float(_agreement(ours, theirs, ~torch.eye(6).bool())) == pytest.approx(expected, abs=1e-5)
    assert _agreement(ours, theirs, torch.zeros(6, 6).bool()).isfinite()


def test_meanings_learn_a_teachers_likeness_of_new_sentences():
    """The teacher knows two kinds of sentence, by their letters."""
    torch.manual_seed(0)
    model, random, recipe = tiny_lcm(), Random(0), SimpleNamespace(init=None, steps=60, learning_rate=4e-3)
    sentences = ["".join(random.choices(letters, k=4)) for _ in range(40) for letters in ("abcdef", "uvwxyz")]
    fit_meanings(model, sentences[:60], torch.eye(2).repeat(30, 1), recipe)
    unseen = model.encode(sentences[60:])
    cosines, is_alike = unseen @ unseen.T, torch.eye(2).repeat(10, 10).bool()
    assert cosines[is_alike].min() > cosines[~is_alike].max()


def test_a_codec_run_resumes_with_its_fitted_meanings(work, tmp_path, capsys):
    command = ["train", "codec", tmp_path, "--data", work / "stories.jsonl", *SMALL, "--vocab-size", 400]
    command += ["--teacher", work / "judge", "--save-steps", 2, "--resume"]
    with killed_after(2):
        assert run(*command) == 130
    saved = tmp_path / "checkpoint-2/optimizer.pt"
    whole = saved.read_bytes()
    other = torch.load(saved)
    other["param_groups"][0]["params"].append(99)
    torch.save(other, saved)
    assert run(*command) == 1
    assert "trained other tensors" in capsys.readouterr().err

    saved.write_bytes(whole)
    assert run(*command) == 0
    weights = [load_file(folder / "checkpoint-4/model.safetensors") for folder in (work / "codec", tmp_path)]
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_a_continuation_that_says_a_sentence_again_is_counted(monkeypatch):
    model, stories = tiny_lcm(), [["A b.", "C d.", "E f."], ["I j.", "K l.", "M n."]]
    written = {"A b. C d.": " Tom ran home. It rained. So Tom ran home.", "I j. K l.": " Night fell."}
    monkeypatch.setattr(model, "generate", lambda opening, _: opening + written[opening])
    monkeypatch.setattr(model.codec, "max_tokens", 40)
    figures = measure_continuations(model, stories)
    assert (figures["repeats_itself"]["value"], figures["continued_sentences"]["value"]) == (0.5, 2)


def test_a_teachers_directions_are_turned_to_the_codecs(work):
    model = load_concept_model(str(work / "codec"))
    sentences = model.split_into_concepts(" ".join(STORIES))
    learned = model.encode(sentences).split(model.codec.part_sizes, 1)[1]
    rotated = learned @ torch.linalg.qr(torch.randn(learned.shape[1], learned.shape[1])).Q
    torch.testing.assert_close(_turned_to_the_codec(rotated, model, sentences), learned, atol=2e-3, rtol=0)


def test_the_export_keeps_its_codec_and_generates(work, tmp_path, capsys):
    assert run("export", work / "run", tmp_path / "model") == 0
    model, codec = (load_concept_model(str(folder)) for folder in (tmp_path / "model", work / "codec"))
    assert torch.equal(model.encode(["It rained."]), codec.encode(["It rained."]))
    capsys.readouterr()
    assert run("generate", tmp_path / "model", "--instruction", "It rained. I left.", "--concepts", 2, "--json") == 0
    report = json.loads(capsys.readouterr().out)
    assert f"It rained. I left. {report['text']}".strip() == model.generate("It rained. I left.", 2)
    assert report["grouped_tokens"] == 2 < report["prompt_tokens"]


def test_a_codec_alone_or_of_another_width_is_named(work, tmp_path, capsys):
    assert run("generate", work / "codec", "--instruction", "Hi.") == 1
    assert "only a codec" in capsys.readouterr().err
    prepared = shutil.copytree(work / "prepared", tmp_path / "prepared")
    tiny_lcm().save_pretrained(prepared / "codec")
    assert run("train", "lcm", tmp_path / "run", "--prepared", prepared) == 1
    assert "width 1024, but its codec 400" in capsys.readouterr().err


def test_the_evaluations_run(work, tmp_path, capsys):
    data, sizes = ["--data", work / "stories.jsonl"], [*SMALL, "--length", 32, "--vocab-size", 300]
    assert run("train", "walsh", tmp_path / "tokens", *data, *sizes, "--architecture", "rope") == 0
    options = ["--judge", work / "judge", "--token-model", tmp_path / "tokens", "--cases", 3]
    assert run("eval", "lcm", work / "run", *data, "--out", tmp_path / "out", *options) == 0
    methods = json.loads((tmp_path / "out/lcm.json").read_text())["methods"]
    assert len(methods) == 4
    assert methods["repeat the last"]["fits_own_story"]["value"] == 0
    capsys.readouterr()
    assert run("eval", "codec", work / "codec", *data, "--reference", work / "judge") == 0
    assert json.loads(capsys.readouterr().out)["bleu_at_noise_0"] == 100


def test_an_oracle_gets_perfect_scores(work):
    model, stories = tiny_lcm(), [["A b.", "C d.", "E f.", "G h."], ["I j.", "K l.", "M n.", "O p."]]

    def oracle(context):
        truth = next(story[1:] for story in stories if story[0] == context[0])
        return Predictions(model.encode(truth), truth)

    methods = {"oracle": Contender(model, oracle), "shuffled": Contender(model, oracle, is_shuffled=True)}
    report = measure_predictions(methods, stories, Judge(str(work / "judge"), model.device), 6)["methods"]
    expected = {"l2": 0, "round_trip_l2": 0, "contrastive_accuracy": 1, "paraphrasing": 1, "rouge_l": 1}
    assert {name: report["oracle"][name]["value"] for name in expected} == expected
    assert report["shuffled"]["rouge_l"]["value"] == 0


def test_the_judges_loss_is_the_stock_models(work):
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(work / "judge"),
        AutoTokenizer.from_pretrained(work / "judge"),
    )
    sentences = ["He left.", "It was a very long day.", "He left."]
    losses = Judge(str(work / "judge"), model.device).losses("I came.", sentences)
    for sentence, loss in zip(sentences, losses, strict=True):
        context, ids = (tokenizer.encode(f"<|im_end|>I came.{more}") for more in ("", f" {sentence}"))
        labels = torch.tensor([[-100] * len(context) + ids[len(context) :]])
        assert loss == pytest.approx(model(torch.tensor([ids]), labels=labels).loss.item(), abs=1e-3)


def test_rouge_l_and_copying():
    # The example of Lin (2004), section 3.1.
    assert rouge_l("police kill the gunman", "police killed the gunman") == 0.75
    assert rouge_l("the gunman kill police", "police killed the gunman") == 0.5
    context = ["Lily had a red ball.", "She went to the park."]
    assert is_mostly_copied("Tom had a red ball.", context)
    assert not is_mostly_copied("Lily threw the ball to her dog.", context)


def test_two_processes_reach_the_loss_of_one(work, tmp_path, capsys):
    command = ["train", "lcm", "--prepared", work / "prepared", *SMALL, "--predictor", "base", "--dropout", 0]
    assert run(*command, tmp_path / "one", "--batch-size", 4) == 0
    expected = json.loads(capsys.readouterr().out.splitlines()[-1])["validation_loss"]
    assert launch_twice(*command, tmp_path / "two")["validation_loss"] == pytest.approx(expected, abs=1e-5)
