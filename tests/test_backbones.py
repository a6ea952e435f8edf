"""One contract for every backbone, on tiny configs, against the stock class."""

import json

import pytest
import torch
from samples import (
    FACT,
    QUESTION,
    chat,
    close,
    overlay,
    run,
    run_naive_forward,
    run_python,
    story,
    train_tokenizer,
    verbatim,
    write_stock_folder,
)
from transformers import AutoModelForCausalLM, DynamicCache

from longreach.convert.grouped import load_grouped
from longreach.convert.serving import PromptGrouper, stock_twin
from longreach.data.chat import Conversation, conversation_prompts
from longreach.data.messages import clean_tools
from longreach.modeling_grouped import BACKBONES

LONG = story(30, fact_at=20)
BOTH_KINDS = ["sliding_attention", "full_attention"]
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "rope_theta": 1e4}
# What sets each apart. The windows are below the skim's own, and above it.
FIELDS = {
    "qwen2": {"use_sliding_window": True, "sliding_window": 100, "layer_types": BOTH_KINDS},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "mistral": {"sliding_window": 1000},
    "gemma3_text": {"sliding_window": 600, "layer_types": BOTH_KINDS, "query_pre_attn_scalar": 30},
    "phi3": {"sliding_window": 900, "rope_parameters": LONG_ROPE, "original_max_position_embeddings": 600},
    "smollm3": {"no_rope_layers": [1, 0]},
    "granite": {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.1},
}


@pytest.fixture(scope="module", params=BACKBONES)
def trio(request, tmp_path_factory):
    """The converted model, its tokenizer, and the stock model."""
    work = tmp_path_factory.mktemp(request.param)
    write_stock_folder(work / "stock", request.param, **FIELDS.get(request.param, {}))
    assert run("convert", "grouped", work / "stock", work / "grouped") == 0
    return *load_grouped(str(work / "grouped")), AutoModelForCausalLM.from_pretrained(work / "stock")


def logits(model, ids, **options):
    output = model.generate(ids, max_new_tokens=4, output_logits=True, return_dict_in_generate=True, **options)
    return torch.stack(output.logits, 1)


def test_ratio_one_is_stock(trio):
    model, tokenizer, stock = trio
    ids = chat(tokenizer, f"{story(12)}\n\n{QUESTION}")
    for ours in (logits(model, ids, group_ratio=1), logits(stock_twin(model), ids)):
        close(ours, logits(stock, ids))


def test_the_skim_is_stock_under_a_naive_mask(trio):
    model, tokenizer, stock = trio
    ids = chat(tokenizer, f"{LONG}\n\n{QUESTION}")
    plan, window = model.group(ids), getattr(stock.config, "sliding_window", None)
    has_both = getattr(stock.config, "layer_types", None) == BOTH_KINDS
    expected = run_naive_forward(stock, plan, sliding_windows=[window, None if has_both else window]).logits[:, -1]
    assert plan.focused.any()
    assert plan.skimmed.sum() > 1200
    close(logits(model, ids)[:, 0], expected)
    close(model(ids, prompt_length=ids.shape[1]).logits[:, -1], expected)


@pytest.mark.parametrize("ratio", ["auto", 4])
def test_cached_reused_and_padded_replies_are_the_plain_one(trio, ratio):
    model, tokenizer, _ = trio
    ids, other = (chat(tokenizer, text) for text in (f"{LONG}\n\n{QUESTION}", f"{LONG} {story(5)}\n\nWho is he?"))
    expected = logits(model, ids, group_ratio=ratio, use_cache=False)
    close(logits(model, ids, group_ratio=ratio), expected)
    for cache in (DynamicCache(), DynamicCache(config=model.config)):
        logits(model, other, cache=cache)
        close(logits(model, ids, group_ratio=ratio, cache=cache), expected)
    batch = tokenizer.pad({"input_ids": [ids[0], other[0]]}, padding_side="left", return_tensors="pt")
    close(logits(model, batch.input_ids, attention_mask=batch.attention_mask, group_ratio=ratio)[:1], expected)


def test_a_selection_is_stock_on_its_embeddings(trio):
    model, tokenizer, stock = trio
    ids = chat(tokenizer, f"{LONG}\n\n{QUESTION}")
    assert FACT in verbatim(model, tokenizer, ids, group_ratio=8)
    embeds = PromptGrouper(model.name_or_path)([{"role": "user", "content": f"{LONG}\n\n{QUESTION}"}], group_ratio=8)
    close(logits(model, ids, group_ratio=8)[:, 0], stock(inputs_embeds=embeds[None]).logits[:, -1])


def test_words_runs_or_is_refused_by_name(trio):
    model, tokenizer, _ = trio
    ids = chat(tokenizer, LONG)
    if model.config.has_llamas_attention:
        assert logits(model, ids, group_policy="words").isfinite().all()
    else:
        with pytest.raises(ValueError, match="the policy words needs"):
            logits(model, ids, group_policy="words")


def test_every_backbone_loads_as_remote_code_on_the_oldest_release(tmp_path):
    text, expected = f"{LONG}\n\n{QUESTION}", {}
    for name in BACKBONES:
        stock = write_stock_folder(tmp_path / f"stock-{name}", name, **FIELDS.get(name, {}))
        assert run("convert", "grouped", stock, tmp_path / name) == 0
        model, tokenizer = load_grouped(str(tmp_path / name))
        ids = tokenizer(text, return_tensors="pt").input_ids
        expected[name] = ids.tolist(), model.generate(ids, max_new_tokens=3)[0, -3:].tolist()
    (tmp_path / "expected.json").write_text(json.dumps(expected))
    code = """
import json, torch, transformers
for name, (ids, reply) in json.load(open("expected.json")).items():
    model = transformers.AutoModelForCausalLM.from_pretrained(name, trust_remote_code=True)
    assert model.generate(torch.tensor(ids), max_new_tokens=3)[0, -3:].tolist() == reply, name
"""
    run_python(tmp_path, code, python=overlay("oldest"))


QUANTISED = """
import torch, transformers
from torchao.quantization import Int8WeightOnlyConfig
del sys.modules["longreach"]
from longreach.cli.main import main

load = transformers.AutoModelForCausalLM.from_pretrained
tokenizer = transformers.AutoTokenizer.from_pretrained("stock")
ids = tokenizer(sys.argv[1], return_tensors="pt").input_ids
for name, method in {
    "bnb": transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"),
    "torchao": transformers.TorchAoConfig(Int8WeightOnlyConfig(version=2)),
}.items():
    load("stock", quantization_config=method).save_pretrained(name)
    tokenizer.save_pretrained(name)
    assert main(["generate", name, "--document", "long.txt", "--instruction", "Who?", "--max-new-tokens", "1"]) == 0
    assert main(["convert", "grouped", name, f"{name}-grouped"]) == 0
    model, stock = load(f"{name}-grouped", trust_remote_code=True), load(name)
    assert model.generate(ids, max_new_tokens=4, group_ratio=1).equal(stock.generate(ids, max_new_tokens=4))
    for ratio in ("auto", 4):
        assert model.generate(ids, max_new_tokens=2, min_new_tokens=2, group_ratio=ratio).shape[1] == ids.shape[1] + 2
    with torch.no_grad():  # the skim's first positions see all that stock's do
        ours, theirs = model(ids, prompt_length=ids.shape[1]).logits, stock(ids).logits
    torch.testing.assert_close(ours[:, :700], theirs[:, :700], atol=0.3, rtol=0)
"""


def test_quantised_sources(tmp_path):
    write_stock_folder(tmp_path / "stock", "qwen3", intermediate_size=128)
    (tmp_path / "long.txt").write_text(LONG, encoding="utf-8")
    run_python(tmp_path, QUANTISED, f"{LONG}\n\n{QUESTION}", python=overlay("recipes"))


# TRL ships these, with the markers that each one's tokenizer has.
TEMPLATES = {
    "qwen2_5": "<|im_start|> <|im_end|>",
    "smollm3": "<|im_start|> <|im_end|>",
    "olmo3_instruct": "<|im_start|> <|im_end|>",
    "llama3_1": "<|start_header_id|> <|end_header_id|> <|eot_id|>",
    "llama3_2": "<|start_header_id|> <|end_header_id|> <|eot_id|>",
    "mistral_7b_v0_3": "[INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] </s>",
    "gemma3": "<start_of_turn> <end_of_turn>",
    "phi3_5": "<|system|> <|user|> <|assistant|> <|end|>",
    "phi4_mini": "<|system|> <|user|> <|assistant|> <|end|>",
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_real_chat_templates_keep_their_turns_and_tools(tmp_path, name):
    (path,) = overlay("recipes").parents[1].glob(f"lib/*/site-packages/trl/chat_templates/{name}.jinja")
    tokenizer = train_tokenizer(path.read_text("utf-8"), TEMPLATES[name].split())
    tokenizer.bos_token = "<pad>"
    model, tokenizer = load_grouped(str(write_stock_folder(tmp_path, "llama", tokenizer)))
    tools = clean_tools([{"name": "dig", "description": "Digs up what was hidden.", "parameters": {"type": "object"}}])
    turns = {"system": "Talk like a sailor.", "user": story(60, fact_at=30), "assistant": "I have read it."}
    messages = [
        *({"role": role, "content": text} for role, text in turns.items()),
        {"role": "user", "content": QUESTION},
    ]
    ids = conversation_prompts(tokenizer, [Conversation(messages, tools=tools)])[0].input_ids
    text = verbatim(model, tokenizer, ids, group_ratio=4)
    for kept in ("Talk like a sailor.", "Digs up what was hidden.", FACT, QUESTION):
        assert kept in text
    assert len(text) < len(turns["user"]) / 2
