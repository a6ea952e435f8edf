"""That each benchmark runs, and compares what it says. No test depends on a time."""

import json

import pytest
import torch
from samples import CHECKPOINTS, EXCERPT, QUESTION, chat, run, tiny_lcm, write_rows

from longreach.evals.speed import concepts as speed_concepts
from longreach.evals.speed import grouping as speed_grouping
from longreach.evals.speed import race
from longreach.evals.speed import walsh as speed_walsh
from longreach.evals.speed.timing import allocated_peak
from longreach.evals.speed.walsh import random_twins


@pytest.fixture
def bench(capsys):
    def bench(*arguments):
        capsys.readouterr()
        assert run("bench", *arguments, "--rounds", 1) == 0
        return json.loads(capsys.readouterr().out)["rows"]

    return bench


def test_a_race_leaves_out_the_warm_up_and_divides_the_rival_by_ours(monkeypatch):
    clock, costs = [0], {"ours": [100, 1, 2, 1], "rival": [100, 4, 4, 3]}
    monkeypatch.setattr(race.time, "perf_counter", lambda: clock[0])
    runs = [lambda name=name: clock.append(clock.pop() + costs[name].pop(0)) for name in costs]
    figures = race.race(*runs, 3, torch.device("cpu"))
    assert (figures["speedup"], figures["seconds"]) == ({"median": 3, "min": 2, "max": 4}, {"ours": 1, "rival": 4})


def test_the_rival_is_the_stock_model_on_a_prompt_of_the_length_asked(model, stock, tokenizer):
    bench = speed_grouping.GroupingBench("", model, tokenizer, QUESTION, EXCERPT, 2, 1, 1)
    twin, ids = bench._stock, bench._prompt(600)
    assert type(twin) is type(stock)
    assert ids.shape[1] == pytest.approx(600, abs=2)
    assert tokenizer.decode(ids[0]).endswith(f"\n\n{QUESTION}<|im_end|>\n<|im_start|>assistant\n")
    assert torch.equal(twin(ids).logits, stock(ids).logits)


def test_grouping_reports_the_caches_true_ratio(bench, grouped_folder, document, tmp_path, monkeypatch):
    monkeypatch.setattr(speed_grouping, "SCALING_TOKENS", (600, 800))
    options = ["--document", document, "--instruction", QUESTION, "--tokens", 600, "--ratio", 4, "--new-tokens", 3]
    options += [
        "--through",
        "generate",
        "mixed",
        "reuse",
        "pipeline",
        "batch",
        "scaling",
        "--batch-size",
        2,
        "--out",
        tmp_path / "out",
    ]
    rows = bench("grouping", grouped_folder, *options)
    positions, cache = (rows["first token, 600 tokens"][name] for name in ("positions", "cache_bytes"))
    assert positions["ours"] <= 150 < 595 < positions["rival"] < 605
    assert cache["rival"] / cache["ours"] == pytest.approx((positions["rival"] + 2) / (positions["ours"] + 2))
    assert len(rows) == 10
    assert rows["first token, 600 tokens"]["dropped_tokens"]["ours"] >= 450
    assert (tmp_path / "out/bench.png").exists()


def test_the_random_qwen3_needs_no_download(bench, document, monkeypatch):
    small = {"vocab_size": 600, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    monkeypatch.setattr(speed_grouping, "QWEN3_SHAPE", speed_grouping.QWEN3_SHAPE | small)
    options = ["--document", document, "--instruction", QUESTION, "--tokens", 640, "--ratio", 8, "--new-tokens", 2]
    options += ["--gpu-kernels", "--int8"]
    assert bench("grouping", "random-qwen3", *options)["first token, 640 tokens"]["positions"]["ours"] <= 81


def test_walsh_and_its_rival_have_the_same_matrices(bench):
    shapes = [
        sorted(layer.weight.shape for layer in model.modules() if isinstance(layer, torch.nn.Linear))
        for model in random_twins(64, 2, torch.device("cpu"), torch.float32)
    ]
    assert shapes[0] == shapes[1]
    options = ["--width", 64, "--layers", 1, "--tokens", 16, "--new-tokens", 2, "--device", "cpu"]
    rows = bench("walsh", *options, "--through", "generate", "training", "int8", "pipeline")
    assert list(rows) == ["prefill", "decoding", "training step", "decoding, int8", "pipeline"]


def test_walshs_text_prompt_has_the_tokens_asked_for():
    bench = speed_walsh.WalshBench(*random_twins(64, 1, torch.device("cpu"), torch.float32), 16, 2, 1, 1)
    assert len(bench._tokenizer.encode(speed_walsh.WORD * 16)) == 16


def test_the_allocated_peak_counts_what_is_held_at_once():
    def run():
        held = torch.ones(1000)
        for _ in range(5):
            torch.ones(500)
        return held

    assert allocated_peak(run, torch.device("cpu")) == 4 * 1500


def test_grouping_takes_memory_in_proportion_to_the_prompt(model, tokenizer):
    def peak(copies):
        ids = chat(tokenizer, f"{EXCERPT[:9000] * copies}\n\n{QUESTION}")
        with torch.no_grad():
            return allocated_peak(lambda: model.group(ids, group_ratio=8 * copies), torch.device("cpu"))

    assert peak(2) < peak(20) < 10 * peak(2)


def test_concepts(bench, tmp_path, monkeypatch):
    monkeypatch.setattr(speed_concepts, "WRITTEN", 2)
    tiny_lcm().save_pretrained(tmp_path / "model")
    (tmp_path / "text.txt").write_text(EXCERPT[:2000], encoding="utf-8")
    rows = bench("lcm", tmp_path / "model", "--data", tmp_path / "text.txt")
    assert list(rows) == [
        "2 concepts after 64",
        "2 concepts after 64, beside one batch",
        "encoding",
        "prediction",
        "decoding",
    ]


@pytest.mark.parametrize("stock_folder", ["llama"], indirect=True)
def test_files(bench, stock_folder, tmp_path):
    assert list(bench("files", CHECKPOINTS / "lcm-small")) == ["export, beside copying"]
    data = write_rows(tmp_path / "rows.jsonl", [{"instruction": "Hello.", "response": "Good day."}])
    assert [name.partition(",")[0] for name in bench("files", stock_folder, "--data", data)] == [
        "convert",
        "export",
        "prepare",
    ]
