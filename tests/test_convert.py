import json
import os
import pickle
import shutil

import pytest
import torch
from huggingface_hub.errors import GatedRepoError
from safetensors.torch import load_file, save_file
from samples import QUESTION, ROOT, STORY, chat, run_python, write_stock_folder

from longreach.cli.main import main
from longreach.convert.export import export
from longreach.convert.grouped import convert_grouped, load_grouped
from longreach.store.families import BASELINE, family_of
from longreach.store.folders import new_folder
from longreach.store.loading import load_tokenizer

STRANGER = """
import json, pickle, sys
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer

folder, again, text = sys.argv[1:]
AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True).save_pretrained(again)
model = AutoModelForCausalLM.from_pretrained(again, trust_remote_code=True)
inputs = AutoTokenizer.from_pretrained(folder, trust_remote_code=True).apply_chat_template(
    [{"role": "user", "content": text}], add_generation_prompt=True, return_tensors="pt"
)
base = AutoModel.from_pretrained(folder, trust_remote_code=True)
config = pickle.loads(pickle.dumps(AutoConfig.from_pretrained(folder, trust_remote_code=True, group_ratio=3)))
print(json.dumps({
    "ids": model.generate(**inputs, group_ratio=6, max_new_tokens=8)[0].tolist(),
    "positions": base(**inputs, prompt_length=inputs.input_ids.shape[1], group_ratio=6).last_hidden_state.shape[1],
    "ratio": config.group_ratio,
}))
"""


def test_a_folder_works_in_a_process_without_this_package(grouped_folder, model, tokenizer, tmp_path):
    text = f"{STORY}\n\n{QUESTION}"
    output = run_python(tmp_path, STRANGER, grouped_folder, tmp_path / "again", text)
    ids = chat(tokenizer, text)
    assert json.loads(output) == {
        "ids": model.generate(ids, group_ratio=6, max_new_tokens=8)[0].tolist(),
        "positions": model.group(ids, group_ratio=6).inputs_embeds.shape[1],
        "ratio": 3,
    }


def test_the_folder_is_whole(stock_folder, grouped_folder):
    assert {path.name for path in stock_folder.iterdir()} < {path.name for path in grouped_folder.iterdir()}
    before, after = (load_file(folder / "model.safetensors") for folder in (stock_folder, grouped_folder))
    assert all(torch.equal(after[name], tensor) for name, tensor in before.items())
    assert not after["model.grouper.adapter.contract.weight"].any()


def test_settings_dtype_and_generation_config_are_saved(stock_folder, tmp_path):
    source, out = shutil.copytree(stock_folder, tmp_path / "source"), tmp_path / "a" / "b"
    (source / "generation_config.json").write_text('{"do_sample": true, "top_k": 7}')
    options = ["--ratio", "4", "--policy", "words", "--threshold", "0.2", "--dtype", "bfloat16"]
    assert main(["convert", "grouped", str(source), str(out), *options]) == 0
    model, _ = load_grouped(str(out))
    assert (model.config.group_ratio, model.config.group_policy, model.config.group_threshold) == (4, "words", 0.2)
    assert (model.dtype, model.generation_config.top_k) == (torch.bfloat16, 7)


def test_resized_embeddings_save_and_load(grouped_folder, tmp_path):
    model, tokenizer = load_grouped(str(grouped_folder))
    model.resize_token_embeddings(len(tokenizer) + 3, mean_resizing=False)
    model.save_pretrained(tmp_path)
    ids = chat(tokenizer, f"{STORY}\n\n{QUESTION}")
    ids[0, 100] = len(tokenizer) + 2
    assert 100 in type(model).from_pretrained(tmp_path).group(ids, group_ratio=8).token_index


def test_a_model_pickles(model, tokenizer):
    ids, options = chat(tokenizer, f"{STORY}\n\n{QUESTION}"), {"group_ratio": 6, "max_new_tokens": 4}
    assert torch.equal(pickle.loads(pickle.dumps(model)).generate(ids, **options), model.generate(ids, **options))


def edit_config(**fields):
    def edit(folder):
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | fields))

    return edit


def edit_weights(change):
    def edit(folder):
        tensors = load_file(folder / "model.safetensors")
        change(tensors)
        save_file(tensors, folder / "edited", {"format": "pt"})
        (folder / "edited").replace(folder / "model.safetensors")

    return edit


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (edit_config(model_type="gpt2"), "model_type 'gpt2'"),
        (edit_config(intermediate_size=32), "do not fit its config"),
        (edit_config(hidden_size="wide"), "hidden_size"),
        (edit_config(quantization_config={"quant_method": "awq"}), "quantised"),
        (edit_config(format_version=99), "newer release"),
        (edit_weights(lambda tensors: tensors.update({"adapter.fc.weight": torch.ones(2)})), "dropped: adapter.fc"),
        (edit_weights(lambda tensors: tensors.pop("model.norm.weight")), "lacks tensors: model.norm.weight"),
        (lambda folder: (folder / "adapter_config.json").write_text("{}"), "adapter"),
        (lambda folder: (folder / "config.json").unlink(), "no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "config.json"),
        (lambda folder: os.truncate(folder / "model.safetensors", 9000), "model.safetensors is damaged"),
        (lambda folder: [path.unlink() for path in folder.glob("tokenizer*")], "source has no tokenizer"),
        (lambda folder: (folder / "README.md").write_text("---\nlicense: [\n---\n"), "README.md has metadata"),
        (lambda folder: os.truncate(folder / "chat_template.jinja", 40), "chat template that is damaged"),
        (shutil.rmtree, "not a folder"),
    ],
)
def test_a_bad_source_gets_one_line_and_no_folder(stock_folder, tmp_path, capfd, damage, message):
    source, outputs = shutil.copytree(stock_folder, tmp_path / "source"), tmp_path / "outputs"
    outputs.mkdir()
    damage(source)
    assert main(["convert", "grouped", str(source), str(outputs / "new" / "model")]) == 1
    (line,) = capfd.readouterr().err.splitlines()
    assert message in line
    assert not any(outputs.iterdir())


def test_export_keeps_each_chat_template_and_refuses_a_damaged_tokenizer(grouped_folder, tmp_path):
    source, tokenizer = shutil.copytree(grouped_folder, tmp_path / "source"), load_tokenizer(str(grouped_folder))
    tokenizer.chat_template = {"default": tokenizer.chat_template, "tool_use": "{{ messages }}"}
    tokenizer.save_pretrained(source)
    export(str(source), tmp_path / "out")
    exported = load_tokenizer(str(tmp_path / "out"))
    assert (exported.chat_template, exported.encode(STORY)) == (tokenizer.chat_template, tokenizer.encode(STORY))

    os.truncate(source / "tokenizer.json", 900)
    with pytest.raises(ValueError, match=r"tokenizer\.json is damaged"):
        export(str(source), tmp_path / "none")
    assert not (tmp_path / "none").exists()


def test_an_output_folder_must_be_new_or_empty(stock_folder, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ValueError, match="already holds files"):
        convert_grouped(str(stock_folder), tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
    (tmp_path / "notes.txt").unlink()
    convert_grouped(str(stock_folder), tmp_path)
    assert (tmp_path / "config.json").exists()


def test_a_backbone_with_biases_converts(tmp_path):
    model, _ = load_grouped(str(write_stock_folder(tmp_path, "llama", attention_bias=True)), group_policy="words")
    assert torch.equal(model.model.grouper.policies.words.front.key.bias, model.model.layers[0].self_attn.k_proj.bias)


def test_the_readme_snippet_runs(grouped_folder, tmp_path):
    snippet = (ROOT / "README.md").read_text("utf-8").split("```python")[1].split("```")[0]
    shutil.copytree(grouped_folder, tmp_path / "grouped-qwen3")
    (tmp_path / "report.txt").write_text(STORY, encoding="utf-8")
    assert run_python(tmp_path, snippet).strip()


def test_an_empty_folder_is_filled_and_not_replaced(stock_folder, tmp_path, monkeypatch):
    tmp_path.chmod(0o750)
    before = tmp_path.stat()
    monkeypatch.chdir(tmp_path)
    assert main(["convert", "grouped", str(stock_folder), "."]) == 0
    assert (tmp_path.stat().st_ino, tmp_path.stat().st_mode) == (before.st_ino, before.st_mode)
    assert (tmp_path / "config.json").exists()
    assert not any(tmp_path.glob(".*"))


@pytest.mark.parametrize("name", [".", "new"])
def test_what_a_kill_left_is_cleared_but_not_a_running_commands(tmp_path, name):
    if (child := os.fork()) == 0:
        with new_folder(tmp_path / name) as folder:
            (folder / "weights").touch()
            os._exit(0)
    os.waitpid(child, 0)
    assert any(tmp_path.rglob("weights"))
    with new_folder(tmp_path / "first") as running:
        (running / "file").touch()
        with new_folder(tmp_path / "second"):
            pass
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["file", "first", "second"]


@pytest.mark.parametrize("policy", ["relevance", "words"])
def test_a_folder_holds_only_its_policys_weights_and_runs_the_other_alike(stock_folder, tokenizer, tmp_path, policy):
    convert_grouped(str(stock_folder), tmp_path, group_policy=policy)
    held = {name.split(".")[3] for name in load_file(tmp_path / "model.safetensors") if ".policies." in name}
    assert held == {policy} - {"relevance"}  # which has no weights
    other, ids = ({"relevance", "words"} - {policy}).pop(), chat(tokenizer, f"{STORY}\n\nSummarise this.")
    models = load_grouped(str(tmp_path))[0], load_grouped(str(stock_folder), group_policy=other)[0]
    assert torch.equal(*(model.group(ids, group_policy=other, group_ratio=3).inputs_embeds for model in models))


def test_a_stock_model_of_a_baselines_class_is_not_taken_for_one():
    assert family_of({"model_type": "mistral"}) is None
    assert family_of({"model_type": "mistral", "training_length": 128}) is BASELINE


def test_a_fault_of_ours_keeps_its_traceback(stock_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("longreach.convert.grouped.token_table", lambda *_: int("a fault"))
    with pytest.raises(ValueError, match="a fault"):
        main(["convert", "grouped", str(stock_folder), str(tmp_path)])


def test_a_gated_model_is_named_as_such(tmp_path, monkeypatch, capsys):
    def refuse(_):
        raise OSError from GatedRepoError.__new__(GatedRepoError)

    monkeypatch.setattr("transformers.PreTrainedConfig.get_config_dict", refuse)
    assert main(["convert", "grouped", "owner/model", str(tmp_path)]) == 1
    assert "owner/model is gated" in capsys.readouterr().err


def test_a_stock_model_always_loads_as_the_same_model_and_leaves_the_seed_alone(stock_folder):
    loads = []
    for seed in (1, 2):
        before = torch.manual_seed(seed).get_state()
        loads.append(load_grouped(str(stock_folder))[0].state_dict())
        assert torch.equal(torch.get_rng_state(), before)
    torch.testing.assert_close(*loads, atol=0, rtol=0)
