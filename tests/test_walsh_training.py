import copy
import json
import math
import shutil
from unittest.mock import Mock

import datasets
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from samples import EXCERPT, launch_twice, tiny_walsh
from transformers.models.mistral.modeling_mistral import MistralAttention

from longreach.cli.main import main
from longreach.data.rows import read_corpus
from longreach.data.tokens import tokenize_corpus
from longreach.evals.walsh.length import measure_lengths
from longreach.modeling_walsh import WalshAttention
from longreach.store.families import load_language_model
from longreach.train.muon import Muon
from longreach.train.walsh.windows import CROWDING, LIKENESS_WEIGHTS, WindowSampler

SMALL = "--vocab-size 400 --width 48 --layers 2 --length 64 --max-positions 512 --batch-size 4"
SMALL += " --passkey-share 0.2 --recall-share 0.3 --lookalike-share 0.3"


@pytest.fixture
def train(document):
    def train(out, *options):
        arguments = [out, "--data", document, *SMALL.split(), "--steps", 9, "--save-steps", 3, *options]
        return main(["train", "walsh", *map(str, arguments)])

    return train


def sample(tokenizer, positions, passkey_share=0.0):
    """The corpus counts up from 1000, so an id says where it came from."""
    return WindowSampler(np.arange(1000, 9000), tokenizer, 64, 512, positions, 4, passkey_share, 0, 0)(list(range(200)))


def test_skips_keep_true_distances(small_tokenizer):
    batch = sample(small_tokenizer, "skips")
    steps = batch["position_ids"].diff()
    assert torch.equal(steps, batch["input_ids"].diff())
    assert steps.min() == 1
    assert set((steps > 1).sum(1).tolist()) == {0, 1, 2, 3, 4}
    assert 0 <= batch["position_ids"].min() < 20 < 500 < batch["position_ids"].max() < 512
    assert torch.equal(batch["labels"][:, 1:] == -100, steps > 1)


def test_weighted_keys_add_up_to_the_text_that_they_stand_for(small_tokenizer):
    batch = sample(small_tokenizer, "weighted-skips")
    positions = batch["position_ids"]
    seen = torch.arange(1, 65)
    skipped = positions - positions[:, :1] + 1 - seen
    torch.testing.assert_close(batch["attention_mask"][:, 0].exp().sum(-1), (seen + CROWDING * skipped).float())


def test_an_offset_is_shared_by_the_batch(small_tokenizer):
    positions = sample(small_tokenizer, "offset")["position_ids"]
    assert torch.equal(positions, (positions[0, 0] + torch.arange(64)).expand(200, 64))
    assert positions[0, 0] > 0
    assert "position_ids" not in sample(small_tokenizer, "none")


def test_a_passkey_example_states_and_repeats_its_key(small_tokenizer):
    batch = sample(small_tokenizer, "skips", passkey_share=1)
    for ids, positions in zip(batch["input_ids"], batch["position_ids"], strict=True):
        text, inserted = small_tokenizer.decode(ids[ids < 1000]), ids < 1000
        assert text == f"\nThe pass key is {text[-6:-1]}.\n\nThe pass key is {text[-6:-1]}."
        assert (positions.diff()[inserted[1:] & inserted[:-1]] == 1).all()


def test_a_repeat_is_one_stretch_twice(small_tokenizer):
    for ids in WindowSampler(np.arange(10**6), small_tokenizer, 64, 512, "none", 4, 0, 1, 0)(list(range(20)))[
        "input_ids"
    ]:
        values, counts = ids.unique(return_counts=True)
        assert 6 <= len(values[counts == 2]) < 20
        assert (values[counts == 2].diff() == 1).all()


def test_lookalikes_are_the_earlier_phrases_most_like_the_texts_own(small_tokenizer):
    corpus = np.random.default_rng(0).integers(12, size=512)  # so that the text is its last 32 tokens
    batch = WindowSampler(corpus, small_tokenizer, 64, 512, "none", 4, 0, 0, 0, lookalike_share=1)([0])
    ids, earlier = batch["input_ids"][0].tolist(), [corpus[start : start + 6].tolist() for start in range(475)]
    assert ids[32:] == corpus[-32:].tolist()
    assert (batch["labels"][0] != -100).nonzero()[:, 0].tolist() == [45, 51, 57, 63]
    shown = [ids[start : start + 6] for start in range(0, 24, 6)]
    assert all(phrase in earlier for phrase in shown)

    def best_likeness(candidates, own):
        return max(sum(LIKENESS_WEIGHTS[np.equal(phrase[:5], own)]) for phrase in candidates)

    for start in range(40, 64, 6):
        assert best_likeness(shown, ids[start : start + 5]) > best_likeness(earlier, ids[start : start + 5]) - 1


@pytest.mark.parametrize("shape", [(8, 24), (24, 8)])
def test_muon_steps_as_torchs_does(shape, monkeypatch):
    """On three matrices with gradients of unlike sizes, of which two go in one stack."""
    torch.manual_seed(0)
    monkeypatch.setattr("longreach.train.muon.STACK_WEIGHTS", 2 * 8 * 24)
    ours = torch.nn.ModuleList(torch.nn.Linear(*shape, bias=False) for _ in range(3))
    theirs, start = copy.deepcopy(ours), copy.deepcopy(ours)
    optimisers = [
        Muon(ours.parameters(), ours, lr=0.1, weight_decay=0.1),
        torch.optim.Muon(theirs.parameters(), 0.1, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
    ]
    for gradients in torch.randn(3, 3, *shape[::-1]) * torch.tensor([1, 1000, 1])[:, None, None]:
        for layers, optimiser in zip((ours, theirs), optimisers, strict=True):
            for layer, gradient in zip(layers, gradients, strict=True):
                layer.weight.grad = gradient.clone()
            optimiser.step()
    for own, expected, first in zip(ours.parameters(), theirs.parameters(), start.parameters(), strict=True):
        assert (own - expected).norm() < 0.03 * (expected - first).norm()


@pytest.mark.parametrize(("failure", "code"), [(KeyboardInterrupt, 130), (RuntimeError("file write failed"), 1)])
def test_a_kill_or_a_full_disk_leaves_whole_checkpoints_to_resume(train, tmp_path, monkeypatch, capsys, failure, code):
    assert train(tmp_path / "whole") == 0
    whole = json.loads(capsys.readouterr().out.splitlines()[-1])
    save = torch.save

    def fail_in_the_last_save(value, path):
        if "checkpoint-9" in str(path):
            raise failure
        save(value, path)

    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", fail_in_the_last_save)
        assert train(tmp_path / "broken") == code
    assert [path.name for path in (tmp_path / "broken").glob("checkpoint-*")] == ["checkpoint-6"]
    (tmp_path / "broken/checkpoint-500.bak").mkdir()
    for _ in range(2):  # the second time, the run is complete
        assert train(tmp_path / "broken", "--resume") == 0
        assert json.loads(capsys.readouterr().out.splitlines()[-1])["validation_loss"] == whole["validation_loss"]
    weights = [load_file(tmp_path / run / "checkpoint-9/model.safetensors") for run in ("whole", "broken")]
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_two_processes_reach_the_loss_of_one(train, document, tmp_path, capsys):
    assert train(tmp_path / "one") == 0
    expected = json.loads(capsys.readouterr().out.splitlines()[-1])["validation_loss"]
    options = [tmp_path / "two", "--data", document, *SMALL.split(), "--steps", 9, "--batch-size", 2]
    assert launch_twice("train", "walsh", *options)["validation_loss"] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("start", ["wired", "random"])
def test_only_a_wired_start_enables_distance_channels_and_freezes_inner_norms(train, tmp_path, start):
    assert train(tmp_path / "run", "--start", start) == 0
    model = load_language_model(str(tmp_path / "run"))
    is_trained = [bool(module.bias.any()) for module in model.modules() if isinstance(module, torch.nn.LayerNorm)]
    assert model.config.distance_channels == (start == "wired")
    assert is_trained == [start == "random"] * 3 + [True]


def test_wired_model_reaches_the_trainer_under_fsdp(train, tmp_path, monkeypatch):
    """FSDP itself needs GPUs, so Trainer is a mock."""
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    monkeypatch.setattr("longreach.train.walsh.run.Trainer", trainer_class := Mock())
    monkeypatch.setattr("longreach.train.walsh.run.run_trainer", Mock())
    assert train(tmp_path / "run", "--optimizer", "adamw") == 0
    assert trainer_class.call_args.kwargs["model"].config.distance_channels


def test_resuming_a_guarded_run_migrates_its_weights(train, tmp_path):
    assert train(tmp_path / "run", "--steps", 2) == 0
    checkpoint, name = tmp_path / "run/checkpoint-2", "model.layers.0.self_attn.q_proj.weight"
    checkpoint = checkpoint.rename(checkpoint.with_name("checkpoint-1"))
    for file_name, changes in (
        ("config.json", {"format_version": 2, "guards_position_code": True, "distance_channels": False}),
        ("trainer_state.json", {"global_step": 1}),
    ):
        (checkpoint / file_name).write_text(json.dumps(json.loads((checkpoint / file_name).read_text()) | changes))
    tensors = {key: tensor.clone() for key, tensor in load_file(checkpoint / "model.safetensors").items()}
    tensors[name][:10] = 100
    save_file(tensors, checkpoint / "model.safetensors", {"format": "pt"})

    assert train(tmp_path / "run", "--steps", 2, "--resume") == 0
    assert not load_file(tmp_path / "run/checkpoint-2/model.safetensors")[name][:10].any()


def test_a_run_is_not_overwritten_or_resumed_with_other_options(train, tmp_path, capsys):
    assert train(tmp_path / "run") == 0
    assert train(tmp_path / "run") == 1
    assert "already holds files" in capsys.readouterr().err
    assert train(tmp_path / "run", "--resume", "--seed", 1) == 1
    assert "made with seed 0" in capsys.readouterr().err


def test_a_run_whose_recipe_has_no_recall_or_lookalike_share_resumes(document, tmp_path):
    command = ["train", "walsh", str(tmp_path / "run"), "--data", str(document), "--length", "16", "--steps", "1"]
    assert main(command) == 0
    recipe = json.loads((tmp_path / "run/recipe.json").read_text())
    del recipe["recall_share"], recipe["lookalike_share"]
    (tmp_path / "run/recipe.json").write_text(json.dumps(recipe))
    assert main([*command, "--resume"]) == 0


def test_gradient_checkpointing_recomputes_each_layer_and_keeps_the_result(train, tmp_path, monkeypatch):
    forward, calls, weights = WalshAttention.forward, [], []

    def counted(layer, *args, **kwargs):
        calls[-1] += layer.training
        return forward(layer, *args, **kwargs)

    monkeypatch.setattr(WalshAttention, "forward", counted)
    for name, options in (("kept", []), ("recomputed", ["--gradient-checkpointing"])):
        calls.append(0)
        assert train(tmp_path / name, *options) == 0
        weights.append(load_file(tmp_path / name / "checkpoint-9/model.safetensors"))
    assert calls == [2 * 9, 2 * 2 * 9]
    torch.testing.assert_close(*weights)


@pytest.mark.parametrize("positions", ["skips", "weighted-skips"])
def test_rope_with_skips_attends_across_them(train, tmp_path, monkeypatch, positions):
    forward, seen = MistralAttention.forward, []

    def watched(attention, *args, attention_mask, position_ids, **kwargs):
        if attention.training and position_ids.diff().max() > 1:
            seen.append(attention_mask is None or bool(attention_mask[..., -1, :].float().exp().ge(1).all()))
            assert attention_mask is None or attention_mask.is_floating_point()
        return forward(attention, *args, attention_mask=attention_mask, position_ids=position_ids, **kwargs)

    monkeypatch.setattr(MistralAttention, "forward", watched)
    assert train(tmp_path / "run", "--architecture", "rope-skips", "--positions", positions) == 0
    assert set(seen) == {True}


def test_export_and_train_on_from_it(train, tmp_path):
    assert train(tmp_path / "run") == 0
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "model")]) == 0
    files = {path.name for path in (tmp_path / "model").iterdir()}
    assert {"modeling_walsh.py", "tokenizer.json", "model.safetensors"} <= files
    assert not [name for name in files if name.endswith((".pt", ".pth", ".bin"))]
    config = json.loads((tmp_path / "model/config.json").read_text())
    assert (config["use_cache"], config["training_length"]) == (True, 64)

    assert train(tmp_path / "more", "--init", tmp_path / "run", "--learning-rate", 0) == 0
    first, second = (load_language_model(str(tmp_path / run / "checkpoint-9")) for run in ("run", "more"))
    torch.testing.assert_close(first.state_dict(), second.state_dict())
    assert main(["export", str(tmp_path / "more"), str(tmp_path / "later")]) == 0
    later = json.loads((tmp_path / "later/config.json").read_text())
    assert config["provenance"]["training"]["width"] == 48
    assert "width" not in later["provenance"]["training"]


def test_eval_sets_walsh_beside_baselines_of_its_size(train, document, tmp_path):
    names = ("walsh", "alibi", "rope", "rope-skips")
    runs = [str(tmp_path / name) for name in names]
    for run, name in zip(runs, names, strict=True):
        assert train(run, "--architecture", name) == 0
    options = ["--data", str(document), "--out", str(tmp_path / "out"), "--multiples", "1", "4", "--trials", "2"]
    assert main(["eval", "length", *runs, *options]) == 0
    walsh, alibi, rope, windowed, skips = json.loads((tmp_path / "out/length.json").read_text()).values()
    for report in (alibi, rope, skips):
        assert report["parameters"] == pytest.approx(walsh["parameters"], rel=0.03)
    short, long = (row["recall"] for row in walsh["by_length"])
    assert (short["passkey"], short["four_keys"], long["four_keys"]) == (0, None, 0)
    assert windowed["by_length"][0] == rope["by_length"][0]
    assert windowed["by_length"][1] != rope["by_length"][1]
    assert {path.name for path in (tmp_path / "out").glob("*.png")} == {"length.png", "passkey.png", "attention-1.png"}


def test_eval_runs_only_the_chosen_tasks(train, document, tmp_path):
    assert train(str(tmp_path / "run")) == 0
    options = ["--data", str(document), "--out", str(tmp_path / "out"), "--multiples", "2", "--trials", "1"]
    assert main(["eval", "length", str(tmp_path / "run"), *options, "--tasks", "decoys"]) == 0
    (report,) = json.loads((tmp_path / "out/length.json").read_text()).values()
    assert list(report["by_length"][0]["recall"]) == ["decoys"]


def test_perplexity_is_that_of_the_models_own_loss(small_tokenizer):
    model = tiny_walsh(vocab_size=400, training_length=64)
    ids = torch.from_numpy(tokenize_corpus([EXCERPT], small_tokenizer)).long()[None, :129]
    report = measure_lengths(model, small_tokenizer, [EXCERPT], [1, 2], tokens=128, trials=1)["by_length"]
    halves = torch.cat([ids[:, :65], ids[:, 64:]])
    for row, windows in zip(report, (halves, ids), strict=True):
        loss = model(windows, labels=windows).loss.item()
        assert row["perplexity"] == pytest.approx(math.exp(loss), abs=0.02)
        size = len(small_tokenizer.decode(ids[0, 1:]).encode())
        assert row["bits_per_byte"] == pytest.approx(loss * 128 / math.log(2) / size, abs=0.002)


def test_a_corpus_from_folders_and_the_hub(document, tmp_path, monkeypatch):
    shutil.copy(document, tmp_path / "second.txt")
    assert len(read_corpus([str(tmp_path)])) == 2

    def load_dataset(name, config, split, streaming):
        return datasets.Dataset.from_dict({"body": [f"{name} {config} {split}", ""]})

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert read_corpus(["owner/books:en"], "test", "body") == ["owner/books en test"]
    with pytest.raises(ValueError, match="no column 'text', only body"):
        read_corpus(["owner/books"])
