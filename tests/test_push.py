import json
import os
import re
import shutil
import subprocess
import sys
import threading

import pytest
from hub import Hub
from huggingface_hub import ModelCard
from samples import CHECKPOINTS, ROOT, overlay, run, run_python, write_stock_folder

from longreach.convert.grouped import load_grouped
from longreach.convert.hub.push import files_to_push

SECRETS = ("optimizer.pt", ".env", "train.log", "notes.py", "data.json", "adapter.safetensors", "runs/tokenizer.json")


@pytest.fixture
def hub():
    with Hub() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    work = tmp_path_factory.mktemp("push")
    stock = write_stock_folder(work / "stock", "qwen3")
    (stock / "README.md").write_text("---\nlicense: apache-2.0\n---\nThe source's own card.")
    (stock / "LICENSE").write_text("Its terms.")
    assert run("convert", "grouped", stock, work / "model") == 0
    for name in SECRETS:
        (work / "model" / name).parent.mkdir(exist_ok=True)
        (work / "model" / name).write_text("a secret")
    return work / "model"


def push(hub, tmp_path, *commands, python=sys.executable, **settings):
    """In a new process, since the Hub's address is read on import. Gives each command's exit code, and the errors."""
    code = "import json, sys; from longreach.cli.main import main; print([*map(main, json.loads(sys.argv[1]))])"
    commands = json.dumps([["push", *map(str, command)] for command in commands])
    environment = os.environ | hub.environment(**settings) | {"HF_HOME": str(tmp_path / "home")}
    result = subprocess.run([python, "-c", code, commands], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1]), result.stderr


def test_each_family_is_pushed_loaded_by_its_card_and_pushed_again(hub, folder, tmp_path):
    sources = {"a/grouped": folder, "a/walsh": CHECKPOINTS / "walsh-small", "a/lcm": CHECKPOINTS / "lcm-small"}
    assert push(hub, tmp_path, *([source, name] for name, source in sources.items()))[0] == [0, 0, 0]
    code = ""
    for name in sources:
        repo = hub.repos[name]
        assert (repo.commits, repo.private) == (1, False)
        assert not any(
            b"a secret" in content or str(folder.parent).encode() in content for content in repo.files.values()
        )
        snippet = re.search(r"```python\n(.*?)```", repo.files["README.md"].decode(), re.DOTALL)[1]
        code += f"{snippet}model.push_to_hub('{name}-again')\n"
        code += f"tokenizer.push_to_hub('{name}-again')\n" * (name != "a/lcm")
        code += f"print('=====')\n{snippet.replace(name, f'{name}-again')}print('=====')\n"
    replies = run_python(tmp_path, code, environment=hub.environment()).split("=====")[:-1]
    assert [reply.strip() for reply in replies[::2]] == [reply.strip() for reply in replies[1::2]]
    assert all(map(str.strip, replies))
    files = hub.repos["a/grouped"].files
    assert ModelCard(files["README.md"].decode()).data.license == "apache-2.0"
    assert files["LICENSE"] == b"Its terms."


def test_privacy_is_kept_and_old_weights_are_replaced(hub, folder, tmp_path):
    sharded = shutil.copytree(folder, tmp_path / "sharded", ignore=shutil.ignore_patterns("model.safetensors"))
    load_grouped(str(folder))[0].save_pretrained(sharded, max_shard_size="500KB")
    commands = [folder, "a/b"], [sharded, "a/b", "--private"], [sharded, "a/b"], [folder, "a/c", "--private"]
    codes, errors = push(hub, tmp_path, *commands)
    assert codes == [0, 1, 0, 0]
    assert "a/b exists and is public" in errors
    assert hub.repos["a/c"].private
    assert {name for name in hub.repos["a/b"].files if "tensors" in name} == {
        p.name for p in sharded.glob("model[-.]*")
    }


def test_a_refused_token_and_a_lost_connection_leave_nothing(hub, folder, tmp_path):
    codes, errors = push(hub, tmp_path, [folder, "a/b"], token="hf_wrong")
    assert (codes, hub.repos) == ([1], {})
    assert "refused the token" in errors
    assert "hf_wrong" not in errors
    hub.hangs_up_on = "/commit/"
    codes, errors = push(hub, tmp_path, [folder, "a/b"])
    assert (codes, hub.repos["a/b"].files) == ([1], {})
    assert "safe to run again" in errors


def test_a_dry_run_shows_the_card_with_training_and_results(tmp_path, document, capsys):
    sizes = ["--steps", 1, "--width", 32, "--vocab-size", 300, "--length", 32]
    assert run("train", "walsh", tmp_path / "run", "--data", document, *sizes) == 0
    report = {str(tmp_path / "run"): {"score": {"value": 0.5, "low": 0.25, "high": 0.75}, "reply": "my own text"}}
    (tmp_path / "results.json").write_text(json.dumps(report))
    capsys.readouterr()
    assert run("push", tmp_path / "run", "a/b", "--dry-run", "--results", tmp_path / "results.json") == 0
    shown = capsys.readouterr().out
    assert "| `data` | `['story.txt']` |" in shown
    assert "| `run` | `score 0.5 (0.25 to 0.75)` |" in shown
    assert not any(text in shown for text in (str(tmp_path), "my own text", "optimizer.pt", "training_args"))


def test_what_cannot_be_pushed_is_named(stock_folder, folder, capsys):
    for source, repo, message in [(stock_folder, "a/b", "convert it first"), (folder, "a/b/c", "Repo id")]:
        assert run("push", source, repo, "--dry-run") == 1
        assert message in capsys.readouterr().err


def test_a_card_that_was_edited_on_the_hub_is_kept(hub, folder, tmp_path):
    assert push(hub, tmp_path, [folder, "a/b"], [folder, "a/c"])[0] == [0, 0]
    edited = hub.repos["a/b"].files["README.md"] = hub.repos["a/b"].files["README.md"].replace(b"# b", b"# Mine")
    walsh = CHECKPOINTS / "walsh-small"
    assert push(hub, tmp_path, [walsh, "a/b"], [walsh, "a/c"])[0] == [0, 0]
    assert hub.repos["a/b"].files["README.md"] == edited
    assert b"Hadamard" in hub.repos["a/c"].files["README.md"]


def test_no_folder_name_goes_out(tmp_path, document, monkeypatch):
    """The data's path looks like a Hub name once the push is made from elsewhere."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "merger/books").mkdir(parents=True)
    shutil.copy(document, "merger/books")
    sizes = ["--steps", 1, "--width", 16, "--heads", 2]
    assert run("train", "codec", "merger/codec", "--data", "merger/books", "--vocab-size", 300, *sizes) == 0
    assert run("prepare", "lcm", "merger/codec", "merger/data", "--data", "merger/books", "--max-concepts", 4) == 0
    assert run("train", "lcm", "merger/run", "--prepared", "merger/data", *sizes) == 0
    assert run("export", "merger/run", "older") == 0
    older = json.loads((tmp_path / "older/config.json").read_text())
    older |= {"_name_or_path": "merger/run", "provenance": {"training": {"data": ["merger/books"]}}}
    (tmp_path / "older/config.json").write_text(json.dumps(older))

    monkeypatch.chdir(tmp_path / "merger")
    for source in ("merger/codec", "merger/run", "older"):
        with files_to_push(tmp_path / source, "a/b", []) as files:
            contents = [file if isinstance(file, bytes) else file.read_bytes() for file in files.values()]
        assert not any(b"merger" in content for content in contents)


def test_the_oldest_hub_client_pushes_and_reports_a_lost_connection(hub, folder, tmp_path, monkeypatch):
    (tmp_path / "longreach").symlink_to(ROOT)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert push(hub, tmp_path, [folder, "a/b"], [folder, "a/b"], python=overlay("oldest"))[0] == [0, 0]
    hub.hangs_up_on = "/commit/"
    assert "safe to run again" in push(hub, tmp_path, [folder, "a/c"], python=overlay("oldest"))[1]
