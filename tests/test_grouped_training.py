import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from samples import (
    FACT,
    QUESTION,
    STORY,
    chat,
    killed_after,
    launch_twice,
    question_rows,
    run,
    run_python,
    story,
    write_rows,
)
from tqdm import tqdm

from longreach.convert.grouped import load_grouped
from longreach.data.chat import chat_prompt
from longreach.train.grouped import prepare as preparing
from longreach.train.grouped.batches import end_ids, greedy_replies
from longreach.train.grouped.shards import Example, PreparedData
from longreach.train.grouped.student import divergence
from longreach.train.grouped.teacher import Lesson, teach

ROWS = [{"instruction": f"Summarise this in {n} words.", "context": story(n), "response": "He called."} for n in (2, 3)]
ROWS += [{"instruction": "Rewrite it.", "context": story(n)} for n in (2, 4)]
ROWS += [{"question": QUESTION, "context": STORY, "answers": ["the walnut tree"]}]
MERGING = {"policy": "learned", "depth": 1, "rank": 32}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("data") / "rows.jsonl", ROWS)


@pytest.fixture(scope="module")
def prepared(stock_folder, data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prepared")
    assert run("prepare", "grouped", stock_folder, folder, "--data", data, "--reply-tokens", 12) == 0
    return folder


@pytest.fixture(scope="module")
def train(stock_folder, prepared):
    def train(out, *options):
        sizes = ["--epochs", 3, "--batch-size", 2, "--save-steps", 2, "--warmup-steps", 0]
        return run("train", "grouped", stock_folder, out, "--prepared", prepared, *sizes, *options)

    return train


@pytest.fixture(scope="module")
def trained(train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    assert train(folder) == 0
    return folder


def test_batched_replies_are_generates(model, stock, tokenizer, monkeypatch):
    prompts = [chat(tokenizer, story(n)) for n in (1, 3, 2)]
    early_end = stock.generate(prompts[0], max_new_tokens=3)[0, -1].item()
    monkeypatch.setattr(model.generation_config, "eos_token_id", [early_end])
    replies = list(greedy_replies(model, [ids[0] for ids in prompts], 8))
    for ids, reply in zip(prompts, replies, strict=True):
        assert torch.equal(reply.ids, stock.generate(ids, max_new_tokens=8, eos_token_id=early_end)[0, ids.shape[1] :])
    assert len(replies[0].ids) < len(replies[1].ids)


def test_prepared_data_holds_generates_prompt_and_stocks_predictions(prepared, stock, tokenizer):
    examples = {tuple(example.prompt_ids.tolist()): example for example in PreparedData(prepared)}
    assert len(examples) == len(ROWS)
    for row in ROWS:
        ids = chat_prompt(tokenizer, row.get("instruction") or row["question"], row["context"]).input_ids
        example = examples[tuple(ids[0].tolist())]
        if "answers" in row:
            assert (tokenizer.decode(example.reply_ids), example.top_ids.numel()) == ("the walnut tree<|im_end|>", 0)
            continue
        if "response" not in row:
            assert torch.equal(example.reply_ids, stock.generate(ids, max_new_tokens=12)[0, ids.shape[1] :])
        logits = stock(torch.cat([ids, example.reply_ids[None, :-1]], 1)).logits[0, ids.shape[1] - 1 :]
        expected = logits.log_softmax(-1).topk(32).values
        torch.testing.assert_close(example.top_log_probs, expected, atol=0.01, rtol=0)
    assert "He called.<|im_end|>" in (prepared / "preview.txt").read_text(encoding="utf-8")


def test_what_is_dropped_or_cut_is_counted(stock_folder, data, tmp_path, capsys):
    limits = ["--max-tokens", 600, "--reply-tokens", 2]
    assert run("prepare", "grouped", stock_folder, tmp_path, "--data", data, *limits) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["counts"]["dropped: the prompt is over --max-tokens"] == len(ROWS) - report["examples"] == 1
    assert report["counts"]["cut: the response is over --reply-tokens"] == 2
    assert report["counts"]["cut: the teacher's reply had not ended"] == 2


def test_a_killed_preparation_resumes(stock_folder, data, prepared, tmp_path, monkeypatch, capsys):
    source = shutil.copy(data, tmp_path)
    command = ["prepare", "grouped", stock_folder, tmp_path / "out", "--data", source, "--reply-tokens", 12]
    monkeypatch.setattr(preparing, "SHARD_EXAMPLES", 2)
    write, written = preparing.write_shard, []

    def die_at_the_second(examples, path, counts):
        written.append(path.name)
        if len(written) == 2:
            raise KeyboardInterrupt
        write(examples, path, counts)

    monkeypatch.setattr(preparing, "write_shard", die_at_the_second)
    assert run(*command) == 130
    with pytest.raises(ValueError, match="unfinished"):
        PreparedData(tmp_path / "out")
    assert run(*command, "--resume") == 0
    assert PreparedData(tmp_path / "out").metadata["counts"] == PreparedData(prepared).metadata["counts"]
    assert written.count("shard-00000.safetensors") == 1
    torch.testing.assert_close(list(PreparedData(tmp_path / "out")), list(PreparedData(prepared)), atol=0.01, rtol=0)

    write_rows(tmp_path / data.name, ROWS[1:])
    assert run(*command, "--resume") == 1
    assert "the data has changed" in capsys.readouterr().err


def test_exercises_come_from_text_and_questions(stock_folder, document, tmp_path):
    sources = [document, write_rows(tmp_path / "questions.jsonl", question_rows())]
    options = ["--data", *sources, "--exercises", 40, "--reply-tokens", 4]
    assert run("prepare", "grouped", stock_folder, tmp_path / "out", *options) == 0
    data = PreparedData(tmp_path / "out")
    assert {bool(example.top_ids.numel()) for example in data} == {True, False}
    assert len(data) + data.metadata["counts"]["dropped: the teacher's answer is wrong"] == 40


def test_the_teacher_reads_the_evidence_and_only_right_answers_stay(model, stock, tokenizer):
    ids, evidence = chat(tokenizer, f"{STORY} {QUESTION}")[0], chat(tokenizer, f"{FACT} {QUESTION}")
    reply = stock.generate(evidence, max_new_tokens=8)[0, evidence.shape[1] :]
    word = max(tokenizer.decode(reply).split(), key=len)
    example = Example(ids, ids < 0, ids[:0])
    lessons = [Lesson(example, evidence[0], [[answer]]) for answer in ("walnut tree", word)]
    (kept,), counts = teach(lessons, model, tokenizer, 8, tqdm(disable=True))
    assert torch.equal(kept.reply_ids, reply)
    assert torch.equal(kept.prompt_ids, ids)
    assert counts["dropped: the teacher's answer is wrong"] == 1


def test_divergence_is_the_kl_when_the_top_is_everything():
    torch.manual_seed(0)
    student, teacher = torch.randn(2, 5, 7).log_softmax(-1)
    expected = torch.nn.functional.kl_div(student, teacher, reduction="batchmean", log_target=True)
    top = teacher.topk(7)
    torch.testing.assert_close(divergence(student, top.indices, top.values), expected)
    assert 0 < divergence(student, top.indices[:, :3], top.values[:, :3]) < expected


def test_a_killed_run_resumes_to_the_same_weights(train, trained, tmp_path):
    with killed_after(5):
        assert train(tmp_path) == 130
    assert train(tmp_path, "--resume") == 0
    weights = [load_file(folder / "checkpoint-6/model.safetensors") for folder in (trained, tmp_path)]
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_the_export_is_the_best_student_and_needs_no_peft(stock_folder, trained, tokenizer, tmp_path):
    history = json.loads((trained / "checkpoint-6/trainer_state.json").read_text())["log_history"]
    best = min((entry for entry in history if "eval_loss" in entry), key=lambda entry: entry["eval_loss"])
    student = load_grouped(str(stock_folder), group_policy="learned", group_merging=MERGING)[0]
    weights = load_file(trained / f"checkpoint-{best['step']}/model.safetensors")
    ids = chat(tokenizer, f"{STORY}\n\nSummarise this.")
    options = {"prompt_length": ids.shape[1], "group_ratio": 2, "logits_to_keep": 1}
    untrained = student(ids, **options).logits
    assert not student.load_state_dict(weights, strict=False).unexpected_keys
    expected = student(ids, **options).logits
    assert not torch.allclose(expected, untrained, atol=0.01)

    assert run("export", trained, tmp_path / "model") == 0
    code = f"""
sys.modules["peft"] = None
import torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained("model", trust_remote_code=True)
assert model.config.group_min_tokens == 512
print(model(torch.tensor({ids.tolist()}), **{options}).logits.tolist())
"""
    torch.testing.assert_close(torch.tensor(json.loads(run_python(tmp_path, code))), expected, atol=1e-3, rtol=0)

    assert run("export", trained, tmp_path / "bare", "--bare") == 0
    assert {path.name for path in (tmp_path / "bare").iterdir()} == {"config.json", "model.safetensors"}
    torch.testing.assert_close(
        load_grouped(str(tmp_path / "bare"))[0](ids, **options).logits, expected, atol=0.05, rtol=0
    )


def test_the_original_recipe_trains_the_adapter_and_layer_zero(train, stock_folder, tmp_path):
    assert train(tmp_path, "--recipe", "original") == 0
    trained = load_grouped(str(tmp_path))[0]
    before = load_grouped(str(stock_folder), group_policy="words")[0].state_dict()
    changed = {name for name, weights in trained.state_dict().items() if not torch.equal(weights, before[name])}
    assert {".".join(name.split(".")[1:3]) for name in changed} == {"grouper.adapter", "layers.0"}
    assert trained.config.group_policy == "words"


@pytest.mark.parametrize("policy", ["learned", "words"])
def test_training_changes_only_merged_prompts(train, policy, stock, model, tokenizer, tmp_path):
    assert train(tmp_path, "--policy", policy) == 0
    student, ids = load_grouped(str(tmp_path))[0], chat(tokenizer, f"{STORY}\n\nSummarise this.")
    assert student.config.group_policy == policy
    assert all(low_rank.up.weight.any() for low_rank in student.model.grouper.lora.values())
    assert student.group(ids, group_ratio=2).is_merged
    assert torch.equal(student(ids).logits, stock(ids).logits)
    skim = {"prompt_length": ids.shape[1], "group_policy": "relevance"}
    assert torch.equal(student(ids, **skim).logits, model(ids, **skim).logits)


def test_training_goes_on_from_a_bare_checkpoint_and_then_needs_it_no_more(trained, prepared, tmp_path, capsys):
    assert run("export", trained, tmp_path / "bare", "--bare") == 0
    command = ["train", "grouped", tmp_path / "bare", "--prepared", prepared, "--learning-rate", 0]
    assert run(*command, tmp_path / "other", "--lora-rank", 4) == 1
    assert "give those options, or none" in capsys.readouterr().err
    assert run(*command, tmp_path / "run") == 0
    expected = load_file(tmp_path / "bare/model.safetensors")
    shutil.rmtree(tmp_path / "bare")
    weights = load_grouped(str(tmp_path / "run"))[0].state_dict()
    assert all(torch.equal(weights[name], tensor.float()) for name, tensor in expected.items())


def test_half_a_lora_is_refused(trained, tmp_path):
    shutil.copy(trained / "checkpoint-6/config.json", tmp_path)
    weights = load_file(trained / "checkpoint-6/model.safetensors")
    del weights["model.grouper.lora.1_self_attn_q_proj.up.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"lacks tensors: model\.grouper\.lora\.1_self_attn_q_proj\.up"):
        load_grouped(str(tmp_path))


def test_data_for_another_template_is_refused(stock_folder, prepared, tmp_path, capsys):
    other = shutil.copytree(stock_folder, tmp_path / "other")
    (other / "chat_template.jinja").write_text(" " + (other / "chat_template.jinja").read_text())
    assert run("train", "grouped", other, tmp_path / "run", "--prepared", prepared) == 1
    assert "another vocabulary or chat template" in capsys.readouterr().err


@pytest.mark.parametrize("stock_folder", ["llama"], indirect=True)
def test_two_processes_reach_the_loss_of_one(stock_folder, prepared, tmp_path, capsys):
    command = ["train", "grouped", stock_folder, "--prepared", prepared, "--epochs", 2, "--warmup-steps", 0]
    assert run(*command, tmp_path / "one", "--batch-size", 2) == 0
    expected = json.loads(capsys.readouterr().out.splitlines()[-1])["validation_loss"]
    two = launch_twice(*command, tmp_path / "two", "--batch-size", 1)
    assert two["validation_loss"] == pytest.approx(expected, abs=1e-3)


def test_an_end_token_of_id_zero_ends_a_reply(model, monkeypatch):
    monkeypatch.setattr(model.generation_config, "eos_token_id", 0)
    assert end_ids(model) == [0]
