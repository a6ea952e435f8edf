"""Other programs' ways of calling these models, and the recipes in docs/tools.md."""

import copy
import json
import math
import re

import pytest
import torch
from samples import (
    CHECKPOINTS,
    EXCERPT,
    FACT,
    QUESTION,
    ROOT,
    STORY,
    chat,
    overlay,
    run,
    run_python,
    story,
    tiny_walsh,
    write_rows,
)
from transformers import AttentionInterface, AutoModelForCausalLM, StoppingCriteria

from longreach.convert.any_model import load_any
from longreach.convert.serving import PromptGrouper
from longreach.data.chat import chat_prompt
from longreach.store.tensor_files import TensorFiles


def recipe(heading):
    page = (ROOT / "docs/tools.md").read_text(encoding="utf-8")
    return re.search(rf"^#+ {heading}\n.*?```python\n(.*?)```", page, re.DOTALL | re.MULTILINE)[1]


@pytest.mark.parametrize("stock_folder", ["qwen3"], indirect=True)
def test_the_recipes_run(grouped_folder, tmp_path):
    assert run("export", CHECKPOINTS / "walsh-small", tmp_path / "walsh") == 0
    write_rows(tmp_path / "texts.jsonl", [{"text": text} for text in STORY.split("\n\n")[:8]])
    # The first recipe loads `model` and `tokenizer`, which the others use.
    checks = {
        "pipeline": "assert result[0]['generated_text']",
        "PEFT": "assert any(weights.grad is not None and weights.grad.any() for weights in lora.parameters())",
        "TRL": "assert trainer.state.global_step == 2 and trainer.state.log_history[-1]['train_loss'] > 0",
        "lm-eval": "figures.append(results['results']['mine']['bits_per_byte,none'])",
        "torchao": "assert 'Int8' in type(model.model.layers[0].self_attn.q_proj.weight).__name__\n"
        f"model.generate(**tokenizer({STORY + QUESTION!r}, return_tensors='pt'), max_new_tokens=2, **grouping)",
    }
    code = "figures = []\n"
    for folder, grouping in ((grouped_folder, {"group_ratio": 4}), (tmp_path / "walsh", {})):
        code += f"grouping = {grouping}\n"
        for heading, check in checks.items():
            code += f"{recipe('Loading')}{recipe(heading)}{check}\n".replace("my-model", str(folder))
    printed = run_python(tmp_path, f"{code}print(figures)", python=overlay("recipes"))
    random_model, trained_model = json.loads(printed.splitlines()[-1])
    assert 1 < trained_model < 2.5 < random_model


@pytest.mark.filterwarnings("ignore:.*deprecated")
@torch.no_grad()
def test_int8_keeps_walshs_perplexity():
    model, tokenizer = load_any(str(CHECKPOINTS / "walsh-small"), torch.float32)
    ids, names = tokenizer(EXCERPT, return_tensors="pt").input_ids[0, :8192].view(-1, 128), {"model": model}
    exec(recipe("int8 on a CPU"), names)
    assert names["model"].lm_head.weight().dtype == torch.qint8
    assert not any(isinstance(module, torch.nn.Linear) for module in names["model"].modules())
    assert (names["model"](ids, labels=ids).loss - model(ids, labels=ids).loss).exp() < 1.01


@pytest.mark.parametrize("options", [{}, {"prompt_lookup_num_tokens": 3}, {"cache_implementation": "static"}])
@pytest.mark.parametrize("family", ["grouped", "walsh"])
def test_as_text_generation_webui_calls(model, tokenizer, family, options):
    """No mask, a stopping criterion that streams, and the reply cut off by the input's length."""
    model, tokenizer = load_any(str(CHECKPOINTS / "walsh-small")) if family == "walsh" else (model, tokenizer)
    text, streamed = f"{STORY}\n\n{QUESTION}", []
    ids = chat(tokenizer, text) if family == "grouped" else tokenizer(text, return_tensors="pt").input_ids

    class Stream(StoppingCriteria):
        def __call__(self, input_ids, scores, **_):
            streamed.append(input_ids[0, ids.shape[1] :].tolist())
            return False

    model.generate(inputs=ids, max_new_tokens=6, do_sample=False, stopping_criteria=[Stream()], **options)
    expected = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=6, do_sample=False)
    assert streamed[-1] == expected[0, ids.shape[1] :].tolist()


@pytest.mark.parametrize("policy", ["relevance", "words"])
def test_half_precision_does_not_overflow(grouped_folder, tokenizer, policy):
    half, ids = load_any(str(grouped_folder), torch.float16)[0], chat(tokenizer, f"{STORY * 4}\n\n{QUESTION}")
    assert half(ids[:, -700:], prompt_length=700, group_ratio=8, group_policy=policy).logits.isfinite().all()
    half.model.embed_tokens.weight.data *= 1000  # so that a sum over a group would
    assert half.group(ids, group_ratio=30).inputs_embeds.isfinite().all()


@pytest.mark.parametrize(("is_shipped", "tolerance"), [(False, 0.02), (True, 0.2)], ids=["random", "walsh-small"])
def test_walsh_in_half_precision_at_its_last_positions(is_shipped, tolerance):
    ids, options = torch.arange(40)[None], {"position_ids": torch.arange(16344, 16384)[None]}
    model = load_any(str(CHECKPOINTS / "walsh-small"))[0] if is_shipped else tiny_walsh(max_position_embeddings=16384)
    full, half = (copy.deepcopy(model).half().to(dtype) for dtype in (torch.float32, torch.float16))
    torch.testing.assert_close(half(ids, **options).logits.float(), full(ids, **options).logits, atol=tolerance, rtol=0)


@torch.no_grad()
def test_half_precision_keeps_walsh_smalls_perplexity_at_its_last_positions():
    (full, tokenizer), (half, _) = (
        load_any(str(CHECKPOINTS / "walsh-small"), dtype) for dtype in (torch.float32, torch.float16)
    )
    ids = tokenizer(EXCERPT, return_tensors="pt").input_ids[:, :256]
    options = {"labels": ids, "position_ids": torch.arange(16128, 16384)[None]}
    assert (half(ids, **options).loss - full(ids, **options).loss).abs() < 0.01


@pytest.mark.parametrize("settings", [{"group_ratio": 3}, {"group_ratio": 3, "group_policy": "words"}])
def test_prompt_embeddings_give_generates_reply_through_a_stock_model(
    grouped_folder, model, tokenizer, settings, tmp_path, monkeypatch
):
    assert run("export", grouped_folder, tmp_path / "stock", "--stock") == 0
    stock, read, names = AutoModelForCausalLM.from_pretrained(tmp_path / "stock"), TensorFiles.read, []
    monkeypatch.setattr(TensorFiles, "read", lambda files, name: names.append(name) or read(files, name))
    embeds = PromptGrouper(str(grouped_folder))(QUESTION, STORY, **settings)
    ids, request_mask = chat_prompt(tokenizer, QUESTION, STORY)
    expected = model.generate(ids, request_mask=request_mask, max_new_tokens=8, **settings)[:, ids.shape[1] :]
    assert torch.equal(stock.generate(inputs_embeds=embeds[None], max_new_tokens=8), expected)
    assert len(embeds) <= math.ceil(ids.shape[1] / 3)
    assert type(stock).__module__.startswith("transformers.models")
    assert not any(".mlp." in name or ".layers.1." in name for name in names)


def test_by_default_prompt_embeddings_are_the_whole_text_and_its_focus(grouped_folder, model, tokenizer):
    embeds, table = PromptGrouper(str(grouped_folder))(QUESTION, story(30)), model.model.embed_tokens.weight
    text = tokenizer.decode(torch.cdist(embeds, table).argmin(1))
    assert story(30) in text
    assert text.count(FACT) == 2


@pytest.mark.parametrize("distance_channels", [False, True])
def test_walsh_as_vllms_transformers_back_end_calls_it(distance_channels):
    """One flat row of several requests, no cache and no mask, and the engine's own attention."""
    model = tiny_walsh(hidden_size=48, distance_channels=distance_channels)
    parts = [torch.arange(5)[None], torch.arange(7, 10)[None]]
    expected = torch.cat([model.model(ids).last_hidden_state for ids in parts], 1)

    def attend(module, query, key, value, attention_mask, scaling, attention_instances, **_):
        requests = zip(
            *(states.split(attention_instances[module.layer_idx], 2) for states in (query, key, value)), strict=True
        )
        mixed = [torch.nn.functional.scaled_dot_product_attention(*r, is_causal=True, scale=scaling) for r in requests]
        return torch.cat(mixed, 2)[0].transpose(0, 1).flatten(1), None

    AttentionInterface.register("engine", attend)
    model.config._attn_implementation = "engine"
    options = {"position_ids": torch.tensor([[0, 1, 2, 3, 4, 0, 1, 2]]), "attention_instances": {0: [5, 3], 1: [5, 3]}}
    outputs = model.model(input_ids=torch.cat(parts, 1), use_cache=False, return_dict=False, **options)
    torch.testing.assert_close(outputs[0], expected)
    assert model.model.is_backend_compatible()


@pytest.mark.parametrize("name", ["ddp", "fsdp"])
def test_accelerate_reads_the_configs(name):
    from accelerate.commands.config import load_config_from_file

    config = load_config_from_file(str(ROOT / f"configs/{name}.yaml"))
    assert config.num_processes == 6
    assert name == "ddp" or config.fsdp_config["fsdp_transformer_layer_cls_to_wrap"] in tiny_walsh()._no_split_modules
