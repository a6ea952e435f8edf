"""What every kind of run refuses: changed or damaged input, a second command in its folder, and NaN."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from samples import STORY, killed_after, run, story, write_rows, write_stock_folder

from longreach.convert.grouped import load_grouped
from longreach.train.grouped import shards
from longreach.train.runs import training_arguments
from longreach.train.walsh import run as walsh

SMALL = ["--steps", 4, "--save-steps", 2, "--width", 16, "--layers", 1, "--heads", 2, "--batch-size", 2]
COMMANDS = {
    "walsh": ["train", "walsh", "walsh", "--data", "story.txt", "--length", 16, "--vocab-size", 300, *SMALL],
    "codec": ["train", "codec", "codec", "--data", "story.txt", "--vocab-size", 300, *SMALL],
    "lcm": ["train", "lcm", "lcm", "--prepared", "concepts", *SMALL],
    "grouped": ["train", "grouped", "stock", "grouped", "--prepared", "examples", "--epochs", 4, "--save-steps", 2],
}


def prepare(text):
    Path("story.txt").write_text(text, encoding="utf-8")
    write_rows(Path("rows.jsonl"), [{"instruction": "Go on.", "context": text[-99:], "response": end} for end in "ab"])
    assert run("prepare", "grouped", "stock", "examples", "--data", "rows.jsonl") == 0
    assert run("prepare", "lcm", "codec", "concepts", "--data", "story.txt", "--max-concepts", 4) == 0


@pytest.fixture(scope="module")
def killed_runs(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("runs"))
        write_stock_folder(folder / "stock", "llama")
        Path("story.txt").write_text(STORY, encoding="utf-8")
        for name, command in COMMANDS.items():
            if name == "lcm":
                prepare(STORY)
            with killed_after(3):
                assert run(*command) == 130
    return folder


@pytest.fixture
def refusal(killed_runs, tmp_path, monkeypatch, capsys):
    """In a copy of those runs, gives the one line that a command fails with."""
    monkeypatch.chdir(shutil.copytree(killed_runs, tmp_path / "copy"))
    for config in Path().glob("grouped/*/config.json"):
        config.write_text(config.read_text().replace(f"{killed_runs}/", ""))

    def refusal(*command):
        capsys.readouterr()
        assert run(*command) == 1
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return refusal


@pytest.mark.parametrize("name", COMMANDS)
def test_a_resume_on_other_data_is_refused(refusal, name):
    for folder in ("examples", "concepts"):
        shutil.rmtree(folder)
    prepare(story(13))
    assert "has changed since" in refusal(*COMMANDS[name], "--resume")


def test_a_base_that_changed_under_a_checkpoint_is_refused(refusal):
    weights = load_file("stock/model.safetensors")
    weights["lm_head.weight"][7, 7] += 1
    save_file(weights, "changed")
    Path("changed").replace("stock/model.safetensors")
    assert "stock has changed since" in refusal(*COMMANDS["grouped"], "--resume")
    assert "trained on other weights" in refusal("export", "grouped", "out")


@pytest.mark.parametrize("file", ["optimizer.pt", "scheduler.pt", "rng_state.pth"])
def test_a_checkpoint_that_lacks_a_file_is_refused(refusal, file):
    Path("walsh/checkpoint-2", file).unlink()
    assert f"lacks its {Path(file).stem} file" in refusal(*COMMANDS["walsh"], "--resume")


@pytest.mark.parametrize(
    ("name", "file"),
    [
        *(("walsh", f"walsh/{file}") for file in ("recipe.json", "inputs.json")),
        *(("walsh", f"walsh/checkpoint-2/{file}") for file in ("trainer_state.json", "optimizer.pt", "tokenizer.json")),
        *(("lcm", f"concepts/{file}") for file in ("text.bin", "vectors.bin", "passages.npy", "codec/tokenizer.json")),
        *(("grouped", f"examples/{file}") for file in ("metadata.json", "shard-00000.safetensors")),
        *(("grouped", f"stock/{file}") for file in ("generation_config.json", "tokenizer_config.json")),
        ("grouped", "grouped/checkpoint-2/model.safetensors"),
    ],
)
def test_a_truncated_file_is_named(refusal, name, file):
    os.truncate(file, Path(file).stat().st_size // 2)
    line = refusal(*COMMANDS[name], "--resume")
    assert file in line
    assert "cut short" in line


def test_two_commands_cannot_share_a_folder(refusal, monkeypatch):
    lines = []
    monkeypatch.setattr(walsh, "run_trainer", lambda *_: lines.append(refusal(*COMMANDS["walsh"], "--resume")))
    assert run(*COMMANDS["walsh"], "--resume") == 0
    assert "another command is working in walsh" in lines[0]


def test_a_run_that_diverges_fails_and_keeps_no_such_checkpoint(refusal):
    shutil.rmtree("walsh")
    assert "diverged" in refusal(*COMMANDS["walsh"], "--learning-rate", 1e30)
    assert not any(Path("walsh").glob("checkpoint-*"))


@pytest.mark.parametrize("name", ["walsh", "grouped"])
@pytest.mark.parametrize("command", [("export", "out"), ("export", "out", "--bare"), ("push", "a/b", "--dry-run")])
def test_nan_weights_go_nowhere(refusal, name, command):
    weights = load_file(path := f"{name}/checkpoint-2/model.safetensors")
    weights[min(weights)].view(-1)[0] = torch.nan
    save_file(weights, "changed")
    Path("changed").replace(path)
    assert "NaN or infinity" in refusal(command[0], name, *command[1:])


def test_only_a_bare_grouped_checkpoint_takes_a_byte_for_a_weight(refusal):
    assert run("export", "grouped", "bare", "--bare", "--dtype", "float8_e5m2") == 0
    exact = load_file("grouped/checkpoint-2/model.safetensors")
    assert Path("bare/model.safetensors").stat().st_size < 0.4 * sum(tensor.nbytes for tensor in exact.values())
    loaded = load_grouped("bare")[0].state_dict()
    for name, tensor in exact.items():
        torch.testing.assert_close(loaded[name], tensor, atol=1e-5, rtol=1 / 8 if tensor.dim() > 1 else 1e-3)
    assert run("export", "grouped", "whole", "--dtype", "float8_e5m2") == 1


def test_a_bare_checkpoint_takes_the_dtype(refusal):
    assert run("export", "grouped", "bare", "--bare", "--dtype", "float32") == 0
    torch.testing.assert_close(*map(load_file, ("bare/model.safetensors", "grouped/checkpoint-2/model.safetensors")))


def test_a_full_disk_in_prepare_is_named(refusal, monkeypatch):
    def fail(*_):
        raise SafetensorError("No space left on device")

    monkeypatch.setattr(shards, "save_file", fail)
    line = refusal("prepare", "grouped", "stock", "more", "--data", "rows.jsonl")
    assert "shard-00000.safetensors could not be written: No space" in line


def test_muon_is_refused_under_fsdp(refusal, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    assert "--optimizer adamw" in refusal(*COMMANDS["walsh"], "--resume")


def test_without_a_launcher_one_gpu_takes_the_whole_batch(tmp_path):
    arguments = training_arguments(tmp_path, 4, 1)
    arguments._n_gpu = 2  # as transformers sets it when it sees two
    assert (arguments.n_gpu, arguments.train_batch_size) == (1, 4)
