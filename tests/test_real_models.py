"""SmolLM2 with its weights, and Qwen3-0.6B's real config and tokenizer with random ones."""

import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file
from samples import CHECKPOINTS, EXCERPT, FACT, QUESTION, SMOLLM2, chat, run, story, verbatim, write_rows
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, DynamicCache

from longreach.cli.main import main
from longreach.convert.grouped import convert_grouped, load_grouped
from longreach.train.grouped.batches import reply_log_probs


@pytest.mark.real_weights
def test_smollm2_answers_from_a_tenth_of_the_positions(smollm2):
    model, tokenizer = smollm2
    ids = chat(tokenizer, f"{story(1000, fact_at=70)}\n\n{QUESTION}")
    assert model.group(ids, group_ratio=11).inputs_embeds.shape[1] < ids.shape[1] / 10
    assert "walnut" in tokenizer.decode(model.generate(ids, group_ratio=11, max_new_tokens=30)[0, ids.shape[1] :])


@pytest.mark.real_weights
def test_smollm2_answers_from_a_skim_and_from_its_cache(smollm2):
    model, tokenizer = smollm2
    ids, earlier = (chat(tokenizer, f"{story(60, fact_at=20)}\n\n{asked}") for asked in (QUESTION, "Summarise it."))
    cache = DynamicCache(config=model.config)
    model.generate(earlier, max_new_tokens=1, past_key_values=cache)
    output = model.generate(ids, max_new_tokens=20, past_key_values=cache)
    assert "walnut" in tokenizer.decode(output[0, ids.shape[1] :])
    assert torch.equal(output, model.generate(ids, max_new_tokens=20))


@pytest.mark.real_weights
def test_smollm2_at_ratio_one_is_stock(smollm2):
    model, tokenizer = smollm2
    stock, ids = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32), chat(tokenizer, story(13))
    assert ids.shape[1] > 512
    assert torch.equal(model.generate(ids, group_ratio=1, max_new_tokens=8), stock.generate(ids, max_new_tokens=8))


@pytest.mark.real_weights
@pytest.mark.parametrize("source", [SMOLLM2, str(CHECKPOINTS / "grouped-smollm2")], ids=["untrained", "shipped"])
def test_smollm2_answers_from_a_text_past_its_window(smollm2, source, tmp_path, capsys):
    (tmp_path / "long.txt").write_text(f"{EXCERPT * 5}\n\n{FACT}\n\n{EXCERPT * 6}", encoding="utf-8")
    options = ["--document", str(tmp_path / "long.txt"), "--instruction", QUESTION, "--max-new-tokens", "20"]
    assert main(["generate", source, *options, "--ratio", "200", "--no-sample", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["prompt_tokens"] > report["dropped_tokens"] > 64_000
    assert "walnut" in report["text"]


@pytest.mark.real_weights
@torch.no_grad()
def test_the_shipped_checkpoint_reads_merged_text_and_leaves_other_prompts_alone(smollm2):
    (stock, tokenizer), model = smollm2, load_grouped(str(CHECKPOINTS / "grouped-smollm2"), torch.float32)[0]
    request = f"Copy out the sentence that starts with: {' '.join(FACT.split()[:3])}"
    ids, bare = chat(tokenizer, f"{story(13)}\n\n{request}"), chat(tokenizer, request)
    plan = model.group(ids, group_ratio=2, group_focus=False)
    assert plan.is_merged
    assert FACT not in tokenizer.decode(ids[~plan.folded])

    def loss(reader, prompt, **settings):
        reply = torch.tensor(tokenizer.encode(FACT))
        return torch.nn.functional.nll_loss(reply_log_probs(reader, prompt[0], reply, **settings), reply)

    whole, without = loss(stock, ids), loss(stock, bare)
    assert loss(model, ids) == whole
    assert (without - loss(model, ids, group_ratio=2, group_focus=False)) / (without - whole) > 0.75


def test_qwen3_at_its_real_size(qwen3_files, tmp_path):
    torch.manual_seed(0)
    stock = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(qwen3_files), dtype=torch.float32).eval()
    stock.save_pretrained(tmp_path / "stock")
    AutoTokenizer.from_pretrained(qwen3_files).save_pretrained(tmp_path / "stock")
    shutil.copyfile(qwen3_files / "generation_config.json", tmp_path / "stock/generation_config.json")
    convert_grouped(str(tmp_path / "stock"), tmp_path / "grouped")
    model, tokenizer = load_grouped(str(tmp_path / "grouped"))

    ids = chat(tokenizer, f"{story(30)}\n\n{QUESTION}", enable_thinking=False)
    assert FACT in verbatim(model, tokenizer, ids, group_ratio=16)
    with torch.no_grad():
        embeds = model.group(ids, group_ratio=16).inputs_embeds
        expected = stock(inputs_embeds=embeds, logits_to_keep=1).logits[:, 0]
    output = model.generate(ids, group_ratio=16, max_new_tokens=1, output_logits=True, return_dict_in_generate=True)
    assert embeds.shape[1] <= math.ceil(ids.shape[1] / 16)
    assert model.generation_config.top_k == 20
    torch.testing.assert_close(output.logits[0], expected)

    rows = [{"instruction": "Who called?", "context": story(length), "response": "I did."} for length in (1, 2)]
    data = ["--data", write_rows(tmp_path / "rows.jsonl", rows), "--no-teacher"]
    assert run("prepare", "grouped", tmp_path / "stock", tmp_path / "prepared", *data) == 0
    options = ["--prepared", tmp_path / "prepared", "--warmup-steps", 0]
    assert run("train", "grouped", tmp_path / "stock", tmp_path / "run", *options) == 0
    trained = load_file(tmp_path / "run/checkpoint-1/model.safetensors")
    assert sum(bool(weights.any()) for name, weights in trained.items() if name.endswith(".up.weight")) == 24 * 7
    shutil.rmtree(tmp_path)  # gigabytes, which pytest would keep
