"""Fused decoding, n-gram drafts, the preallocated cache and compilation. They run on the GPU if there is one."""

import copy

import numpy as np
import pytest
import torch
from samples import FACT, QUESTION, chat, close, story, tiny_walsh, write_stock_folder
from test_learned import merging_model
from transformers import AttentionInterface, CompileConfig, DynamicCache

from longreach.common import cpu_kernels, decoding, generation, kv_cache
from longreach.common.compat import CACHE_ARGUMENT
from longreach.common.ngram_drafts import propose_draft
from longreach.convert.grouped import load_grouped
from longreach.grouping import execution_plan, grouper
from longreach.store.devices import pick_device

DEVICE = pick_device(None)
LONG_PROMPT = f"{story(30)}\n\n{QUESTION}"


@pytest.fixture(scope="module")
def qwen3_directory(tmp_path_factory):
    return write_stock_folder(tmp_path_factory.mktemp("qwen3"), "qwen3")


@pytest.fixture(params=["short", "sparse", "merged", "walsh"])
def case(request, qwen3_directory, monkeypatch):
    """Return a model, a left-padded batch, and arguments of `generate`."""
    monkeypatch.setattr(grouper, "MIN_SPARSE_TOKENS_TRITON", 1024)
    monkeypatch.setattr(grouper, "MIN_SPARSE_TOKENS_OTHER", 1024)
    model, tokenizer = merging_model(qwen3_directory)
    texts = [LONG_PROMPT if request.param in ("sparse", "merged") else f"{FACT} {FACT} {QUESTION}", FACT]
    batch = tokenizer.pad(
        {"input_ids": [chat(tokenizer, text)[0] for text in texts]}, padding_side="left", return_tensors="pt"
    )
    if request.param == "walsh":
        model = tiny_walsh(vocab_size=len(tokenizer), hidden_size=64, distance_channels=True)
    model.config.use_gpu_kernels = True
    return model, batch, {"group_ratio": 2} if request.param == "merged" else {}


@pytest.fixture
def step_lengths(monkeypatch):
    """The number of tokens in each step that a `Decoder` runs outside a CUDA graph."""
    lengths, run_step = [], decoding.Decoder._run_step
    monkeypatch.setattr(
        decoding.Decoder,
        "_run_step",
        lambda self, ids, start: lengths.append(ids.shape[1]) or run_step(self, ids, start),
    )
    return lengths


def generate_logits(model, input_ids, new_token_count=12, **options):
    """Return the logits [steps, B, V] along a fixed completion, so that rounding cannot change later inputs."""

    def force_token(ids, scores):
        return scores.index_fill(1, ids.new_tensor([40 + ids.shape[1] % 4]), 1e4)

    options |= {"output_logits": True, "return_dict_in_generate": True, "logits_processor": [force_token]}
    return torch.stack(model.generate(input_ids.to(model.device), max_new_tokens=new_token_count, **options).logits)


@pytest.mark.parametrize("batch_size", [1, 2])
@pytest.mark.parametrize("dtype", [torch.float32] + [torch.float16, torch.bfloat16] * (DEVICE.type == "cuda"), ids=str)
def test_fused_decoding_matches_the_modules_while_the_cache_grows(case, batch_size, dtype, step_lengths, monkeypatch):
    monkeypatch.setattr(kv_cache, "MAX_SPARE_POSITIONS", 3)
    monkeypatch.setattr(generation, "MAX_SPARE_POSITIONS", 3)
    model, batch, options = case
    input_ids, options["attention_mask"] = (
        tensor[:batch_size].to(DEVICE) for tensor in (batch.input_ids, batch.attention_mask)
    )
    expected = generate_logits(model.to(dtype).to(DEVICE, torch.float32), input_ids, disable_compile=True, **options)
    module_error = (
        (generate_logits(model.to(dtype), input_ids, disable_compile=True, **options) - expected).abs().mean()
    )
    assert not step_lengths
    logits = generate_logits(model, input_ids, **options)
    assert len(step_lengths) == 1 if DEVICE.type == "cuda" else step_lengths
    if dtype == torch.float32:
        close(logits, expected)
    else:  # half precision rounds each kernel differently, so the modules' own error sets the limit
        assert (logits - expected).abs().mean() < 2 * module_error


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "temperature": 0.3}, {"repetition_penalty": 1.1}], ids=str)
def test_drafts_change_neither_tokens_nor_the_cache(model, stock, options, step_lengths):
    input_ids, results = torch.tensor([[5, 6, 7, 8, 9] * 6]), []
    # The completion repeats 5 to 8, so drafts are accepted, and then continues freely, so they are rejected.
    bias = {(5,): 8.0, (5, 6): 50.0, (6, 7): 50.0, (7, 8): 50.0, (9, 5): 50.0}
    for each in (model, stock):
        torch.manual_seed(0)
        results.append(
            each.generate(input_ids, max_new_tokens=30, sequence_bias=bias, return_dict_in_generate=True, **options)
        )
    assert max(step_lengths) > 1
    assert len(step_lengths) < 29
    assert torch.equal(*(result.sequences for result in results))
    close(*(result[CACHE_ARGUMENT].layers[1].keys for result in results))


@pytest.mark.parametrize(
    ("token_ids", "expected"),
    [
        ([1], []),
        ([1, 2, 9, 1, 2], []),
        ([1, 2, 3, 4, 5, 6, 1, 2, 3], [4, 5]),
        ([0, 1, 2, 3, 4, 1, 2, 3, 5, 0, 1, 2, 3], [4, 1, 2]),
    ],
)
def test_draft_follows_the_longest_match(token_ids, expected):
    assert propose_draft(np.array(token_ids)) == expected


@pytest.mark.parametrize("change", ["hook", "activation", "forward"])
def test_modified_module_is_not_bypassed(model, stock, change):
    input_ids, models = torch.arange(3, 23)[None], [copy.deepcopy(model), copy.deepcopy(stock)]
    for mlp in (each.model.layers[1].mlp for each in models):
        if change == "hook":
            mlp.down_proj.register_forward_hook(lambda module, inputs, output: 2 * output)
        elif change == "activation":
            mlp.act_fn = torch.nn.Tanh()
        else:
            mlp.forward = torch.sin
    close(*(generate_logits(each, input_ids) for each in models))


@pytest.mark.needs_hardware
@pytest.mark.skipif(not cpu_kernels.HAS_INT8, reason="this processor lacks the instructions")
@pytest.mark.parametrize("disable_compile", [False, True])
def test_int8_decoding_is_close_and_packed_weights_follow_updates(tmp_path, disable_compile):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
    model, tokenizer = load_grouped(str(write_stock_folder(tmp_path, "llama", **sizes)))
    input_ids, options = chat(tokenizer, LONG_PROMPT), {"new_token_count": 3, "disable_compile": disable_compile}
    generate_logits(model, input_ids, decode_int8=True, **options)
    for name, weight in model.named_parameters():
        weight.data *= 0.15 if "proj" in name else 1  # as PEFT merges an adapter
    logits, expected = (generate_logits(model, input_ids, decode_int8=flag, **options) for flag in (True, False))
    assert torch.equal(logits, generate_logits(copy.deepcopy(model), input_ids, decode_int8=True, **options))
    assert torch.equal(logits[0], expected[0])
    assert 0 < (logits - expected).norm() < 0.03 * expected.norm()


def test_invalid_decode_int8_is_rejected(model):
    with pytest.raises(ValueError, match=r"decode_int8 must be .* not 'yes'"):
        model.generate(torch.tensor([[5]]), decode_int8="yes", max_new_tokens=1)


def test_preallocated_cache_matches_a_dynamic_cache_under_its_operations():
    torch.manual_seed(0)
    caches = DynamicCache(), DynamicCache()
    assert kv_cache.preallocate_cache(caches[0], 1, 8)
    operations = [("crop", -2), ("batch_repeat_interleave", 2), ("reorder_cache", torch.tensor([3, 0, 0, 2]))]
    for name, argument in [*operations, ("batch_select_indices", torch.tensor([1])), ("crop", -1), ("crop", -1)]:
        states = torch.randn(2, len(caches[1].layers[0].keys) if caches[1].layers else 2, 2, 3, 4)
        torch.testing.assert_close(*(cache.update(*states, 0) for cache in caches), atol=0, rtol=0)
        for cache in caches:
            getattr(cache, name)(argument)
        caches = copy.deepcopy(caches)


def test_cache_filled_in_inference_mode_is_reusable_outside_it(model, tokenizer):
    input_ids, cache = chat(tokenizer, LONG_PROMPT), DynamicCache()
    with torch.inference_mode():
        expected = generate_logits(model, input_ids, 2, cache=cache)
    close(generate_logits(model, input_ids, 2, cache=cache), expected)


@pytest.mark.parametrize("case", ["sparse", "merged"], indirect=True)
def test_prefill_layers_and_decoding_compile_without_graph_breaks(case, monkeypatch):
    torch.compiler.reset()
    model, batch, options = case
    options |= {"attention_mask": batch.attention_mask, "new_token_count": 4}
    expected, graphs = generate_logits(model, batch.input_ids, **options), []

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return graph

    config = CompileConfig(fullgraph=True, backend=record_graph, mode=None)
    config._compile_all_devices = True
    close(
        generate_logits(model, batch.input_ids, cache_implementation="static", compile_config=config, **options),
        expected,
    )
    assert len(graphs) == 1

    monkeypatch.setattr(execution_plan, "MIN_HIDDEN_SIZE", 10**6)
    for layer in model.model.layers:
        layer.compile(fullgraph=True, backend=record_graph)
    with torch.no_grad():
        settings = {name: options[name] for name in options.keys() - {"new_token_count"}}
        logits = model(batch.input_ids, prompt_length=batch.input_ids.shape[1], use_cache=False, **settings).logits
    close(logits[:, -1], expected[0])
    assert len(graphs) > 1


@pytest.mark.parametrize("settings", [{"group_ratio": 4}, {"group_policy": "words"}], ids=str)
def test_engines_that_cannot_group_reject_a_grouping_model(qwen3_directory, settings, monkeypatch):
    model = load_grouped(str(qwen3_directory), **settings)[0]
    with pytest.raises(ValueError, match="generate_batch cannot apply group_ratio"):
        model.generate_batch([[5, 6]])
    monkeypatch.setitem(AttentionInterface._global_mapping, "vllm", None)
    model.config._attn_implementation = "vllm"
    with pytest.raises(ValueError, match="vLLM cannot apply group_ratio"):
        model.base_model_class(model.config)
