"""Exported folders, in new processes under each supported transformers."""

import json
from pathlib import Path

import pytest
from samples import CHECKPOINTS, QUESTION, STORY, overlay, run, run_python, write_stock_folder

from longreach.convert.any_model import load_any

TEXT = f"{STORY}\n\n{QUESTION}"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    work = tmp_path_factory.mktemp("exported")
    for name in ("qwen3", "llama"):
        assert run("convert", "grouped", write_stock_folder(work / f"stock-{name}", name), work / name) == 0
    for name in ("walsh", "lcm"):
        # Walsh's logits are compared more finely than its stored float16 can tell.
        dtype = ["--dtype", "float32"] if name == "walsh" else []
        assert run("export", CHECKPOINTS / f"{name}-small", work / name, *dtype) == 0
    return {name: str(work / name) for name in ("qwen3", "llama", "walsh", "lcm")}


def reply_here(folder):
    model, tokenizer = load_any(folder)
    if tokenizer is None:
        return model.generate(TEXT, 2, stop=False).removeprefix(TEXT)
    ids, ratio = tokenizer(TEXT, return_tensors="pt").input_ids, {"group_ratio": 4} if hasattr(model, "group") else {}
    return model.generate(ids, max_new_tokens=6, do_sample=False, **ratio)[0, ids.shape[1] :].tolist()


@pytest.mark.parametrize(
    ("environment", "versions"),
    [("oldest", ("5.6.", "2.9.")), ("transformers-5.17", ("5.17.", "")), ("transformers-newest", ("", ""))],
)
def test_the_contract_holds(folders, environment, versions, tmp_path):
    code = "import torch, transformers\n"
    code += f"assert all(map(str.startswith, (transformers.__version__, torch.__version__), {versions}))\n"
    code += Path(__file__).with_name("contract.py").read_text()
    printed = run_python(tmp_path, code, json.dumps([TEXT, folders]), python=overlay(environment))
    assert json.loads(printed) == {name: reply_here(folder) for name, folder in folders.items()}
