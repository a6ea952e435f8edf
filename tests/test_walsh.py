import copy
import json
from itertools import pairwise, product

import pytest
import torch
from samples import run_python, tiny_walsh
from transformers import DynamicCache, StaticCache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from longreach.configuration_walsh import WalshConfig
from longreach.modeling_walsh import MAX_EXACT_PENALTY, WalshForCausalLM, compute_distance_channels, position_code

IDS = torch.randint(3, 97, (2, 12), generator=torch.Generator().manual_seed(0))
SKIPPING = torch.tensor([[3, 4, 5, 6, 40, 41, 42, 43, 200, 201, 202, 203]])
PACKED = torch.tensor([[7, 8, 9, 30, 31, 31, 32, 90, 0, 1, 2, 3]])  # sequences of 5, 3 and 4 tokens
DISTANCE_FIELDS = {"distance_channels": True, "hidden_size": 48}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def flash_stand_in(module, query, key, value, mask, cu_seq_lens_q=None, **kwargs):
    """What transformers has the flash kernels compute from these arguments."""
    assert "position_ids" not in kwargs  # they would split sequences at each skip
    rows, _, length, _ = query.shape
    if mask is not None:  # a static cache is longer than the mask
        key, value = key[:, :, : mask.shape[1]], value[:, :, : mask.shape[1]]
    visible = torch.ones(rows, length, key.shape[2], dtype=torch.bool).tril(key.shape[2] - length)
    if mask is not None:
        assert mask.ndim == 2
        visible &= mask[:, None].bool()
    elif cu_seq_lens_q is not None:
        assert cu_seq_lens_q.dtype == torch.int32
        assert kwargs["max_length_q"] == kwargs["max_length_k"] == cu_seq_lens_q.diff().max()
        sequence = torch.repeat_interleave(kwargs["cu_seq_lens_k"].diff()).view(rows, length)
        visible &= sequence[:, :, None] == sequence[:, None]
    mixed = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, visible[:, None], scale=kwargs["scaling"]
    )
    return mixed.transpose(1, 2), None


@pytest.fixture(params=[{}, DISTANCE_FIELDS], ids=["original", "distance_channels"])
def config_fields(request):
    return request.param


@pytest.fixture(params=["sdpa", "eager", "flash_attention_2"])
def walsh(request, monkeypatch, config_fields):
    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._local_mapping, "flash_attention_2", flash_stand_in)
    model = tiny_walsh(**config_fields)
    model.config._attn_implementation = request.param
    return model


def naive_code(position, width, rows, offset, gain):
    weights = [(position >> digit & 1) - offset for digit in range(len(rows))]
    return [
        gain * sum(w * (-1) ** (r & j).bit_count() for w, r in zip(weights, rows, strict=True)) for j in range(width)
    ]


def compute_naive_distance_score(query_position, key_position, slope, odd_bonus):
    score, lower_rewards = 0.0, 0.0
    for bit in range(8):
        reward, cost, bonus = min(slope * 2**bit, 6), slope + lower_rewards, odd_bonus if bit == 0 else 0
        difference = (key_position >> bit & 1) - (query_position >> bit & 1)
        score += {1: reward + bonus, 0: 0, -1: bonus - cost}[difference]
        lower_rewards += reward
    return score


def compute_naive_distance_bias(layer_idx, positions):
    """Return the additive attention bias [H, T, T] of 4 heads. Only the heads with a slope have one."""
    bias, pairs = torch.zeros(4, len(positions), len(positions)), list(product(positions, repeat=2))
    for head, slope in enumerate((2, 1 / 4, 1 / 32) if layer_idx else (2, 1 / 2, 1 / 4, 1 / 16)):
        scores = [compute_naive_distance_score(*pair, slope, odd_bonus=6 if head == 0 else 0) for pair in pairs]
        bias[head] = torch.tensor(scores).view_as(bias[head])
    return bias


def naive_logits(model, ids, positions):
    """One sequence, through torch's own attention."""
    hidden_size = model.config.hidden_size
    code = torch.tensor([naive_code(p, hidden_size, range(8), 0, 0.3333) for p in positions.tolist()])
    hidden, alpha = hidden_size**0.5 * model.model.embed_tokens(ids) + code, 4**0.25
    for layer_idx, layer in enumerate(model.model.layers):
        ours, attention = layer.self_attn, torch.nn.MultiheadAttention(hidden_size, 4)
        attention.in_proj_weight.data = torch.cat([ours.q_proj.weight, ours.k_proj.weight, ours.v_proj.weight])
        attention.in_proj_bias.data = torch.cat([ours.q_proj.bias, ours.k_proj.bias, ours.v_proj.bias])
        attention.out_proj = ours.o_proj
        bias = torch.full((len(ids), len(ids)), -torch.inf).triu(1)
        if model.config.distance_channels:
            bias = bias + compute_naive_distance_bias(layer_idx, positions.tolist())
            for parameter in (attention.in_proj_weight, attention.in_proj_bias):  # the bias replaces 9 channels
                parameter.data.unflatten(0, (3, 4, -1))[:2, : 3 if layer_idx else 4, :9] = 0
        hidden = layer.attention_norm(alpha * hidden + attention(hidden, hidden, hidden, attn_mask=bias)[0])
        hidden = layer.mlp_norm(alpha * hidden + layer.down_proj(torch.nn.functional.gelu(layer.up_proj(hidden))))
    return model.lm_head(hidden)


def test_the_default_is_the_published_size():
    with torch.device("meta"):
        assert WalshForCausalLM(WalshConfig()).num_parameters() == 1_742_568_704


@pytest.mark.parametrize(("bits", "offset"), [("binary", 0), ("centered", 0.5)])
@pytest.mark.parametrize("rows", [None, [23, 1, 16, 5, 7, 2, 11, 12, 3, 9, 10, 20, 21, 22]])
@pytest.mark.parametrize("autocast", [False, True])
def test_the_position_code_is_exact(bits, offset, rows, autocast):
    config = WalshConfig(hidden_size=24, num_attention_heads=2, position_bits=bits, position_rows=rows, position_gain=1)
    positions = [0, 1, 257, 9999, 16383]
    with torch.autocast("cpu", enabled=autocast):
        code = position_code(torch.tensor([positions]), config)
    assert code[0].tolist() == [naive_code(position, 24, rows or range(14), offset, 1) for position in positions]


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("rows", [1, 2])
def test_a_token_after_a_skip_sees_those_before_it(walsh, use_cache, rows):
    logits = walsh(IDS[:rows], position_ids=SKIPPING, use_cache=use_cache).logits
    assert_close(logits[-1], naive_logits(walsh, IDS[rows - 1], SKIPPING[0]))


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("mask", [None, torch.ones(2, 12), (torch.arange(12) < 11).expand(2, 12)], ids=range(3))
def test_packed_sequences_do_not_see_each_other(walsh, use_cache, mask):
    logits = walsh(IDS, mask, PACKED, use_cache=use_cache).logits
    for start, stop in pairwise([0, 5, 8, 11]):
        assert_close(logits[1, start:stop], naive_logits(walsh, IDS[1, start:stop], PACKED[0, start:stop]))


def test_explicit_lengths_start_sequences(walsh):
    lengths = {"cu_seq_lens_q": torch.tensor([0, 5, 12], dtype=torch.int32), "max_length_q": 7, "max_length_k": 7}
    lengths["cu_seq_lens_k"] = lengths["cu_seq_lens_q"]
    assert_close(walsh(IDS[:1], **lengths).logits[0, 5:], naive_logits(walsh, IDS[0, 5:], torch.arange(7)))
    logits = walsh(IDS[:1], position_ids=SKIPPING, **lengths).logits
    assert_close(logits[0, 5:], naive_logits(walsh, IDS[0, 5:], SKIPPING[0, 5:]))


@pytest.mark.parametrize("real", [slice(0, 8), slice(4, 12)], ids=["right", "left"])
def test_a_padded_row_gives_what_it_gives_alone(walsh, real):
    mask = torch.ones_like(IDS)
    mask[0] = 0
    mask[0, real] = 1
    assert_close(walsh(IDS, mask).logits[0, real], naive_logits(walsh, IDS[0, real], torch.arange(8)))


@pytest.mark.parametrize("name", ["cache", "past_key_values"])
def test_cached_equals_uncached(walsh, name):
    cache = {name: DynamicCache(config=walsh.config)}
    parts = [walsh(IDS[:, a:b], position_ids=SKIPPING[:, a:b], **cache).logits for a, b in pairwise([0, 5, 6, 12])]
    assert_close(torch.cat(parts, 1), walsh(IDS, position_ids=SKIPPING).logits)


@pytest.mark.parametrize("max_cache_len", [12, 20])
@pytest.mark.parametrize("padding_length", [None, 0, 2], ids=["no_mask", "all_ones_mask", "left_padding"])
@torch.no_grad()
def test_static_cache_logits_match_uncached_logits(walsh, padding_length, max_cache_len):
    cache, chunks = StaticCache(config=walsh.config, max_cache_len=max_cache_len), []
    for start, stop in pairwise([0, 5, 6, 12]):
        mask = None if padding_length is None else (torch.arange(stop) >= padding_length).expand(2, -1)
        chunks.append(walsh(IDS[:, start:stop], mask, cache=cache).logits)
    assert_close(torch.cat(chunks, 1)[:, padding_length:], walsh(IDS[:, padding_length:]).logits)


@pytest.mark.parametrize(
    "options", [{}, {"use_cache": False}, {"cache_implementation": "static"}, {"prefill_chunk_size": 3}], ids=str
)
@pytest.mark.parametrize("backend", ["sdpa", "eager"])
def test_generate_with_left_padding(options, backend, config_fields):
    model, expected = tiny_walsh(attn_implementation=backend, **config_fields), IDS[0, 4:]
    for _ in range(6):
        expected = torch.cat([expected, naive_logits(model, expected, torch.arange(len(expected)))[-1:].argmax(-1)])
    mask = torch.ones_like(IDS)
    mask[0, :4] = 0
    assert torch.equal(model.generate(IDS, attention_mask=mask, max_new_tokens=6, **options)[0, 4:], expected)


def test_outputs_on_request():
    output = tiny_walsh(attn_implementation="eager")(
        IDS, output_attentions=True, output_hidden_states=True, logits_to_keep=2
    )
    assert (output.logits.shape, len(output.hidden_states)) == ((2, 2, 97), 3)
    assert [weights.shape for weights in output.attentions] == [(2, 4, 12, 12)] * 2
    assert_close(output.attentions[1].tril().sum(-1), torch.ones(2, 4, 12))


def test_gradient_checkpointing_keeps_the_gradients(walsh):
    twin = copy.deepcopy(walsh)
    twin.gradient_checkpointing_enable()
    for model in (walsh, twin):
        model.train()(IDS, position_ids=PACKED, labels=IDS).loss.backward()
    assert_close([p.grad for p in twin.parameters()], [p.grad for p in walsh.parameters()])


@pytest.mark.parametrize("positions", [None, SKIPPING, PACKED], ids=["plain", "skipping", "packed"])
def test_compiles_without_a_graph_break(positions):
    model = tiny_walsh(**DISTANCE_FIELDS if positions is SKIPPING else {})
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_close(compiled(IDS, position_ids=positions).logits, model(IDS, position_ids=positions).logits)
    with pytest.raises(RuntimeError, match="positions must be from 0 to 255"):
        compiled(IDS, position_ids=SKIPPING + 100)


def test_a_compiled_decoding_step(config_fields):
    model = tiny_walsh(**config_fields)
    cache = StaticCache(config=model.config, max_cache_len=20)
    with torch.no_grad():
        model(IDS[:, :-1], cache=cache)
        logits = torch.compile(model, fullgraph=True, backend="aot_eager")(IDS[:, -1:], cache=cache).logits
    assert_close(logits, model(IDS).logits[:, -1:])


def compute_distance_scores(positions, dtype=torch.float32):
    """Return the attention scores [H, T, T] of a later layer's distance channels, at a head dimension of 32."""
    config = WalshConfig(hidden_size=128, num_attention_heads=4, distance_channels=True)
    zeros = torch.zeros(1, 4, len(positions), 32, dtype=dtype)
    query, key = compute_distance_channels(positions[None], config, dtype)[1].write_channels(zeros, zeros)
    return (query.float() @ key.float().mT)[0] / 32**0.5


@pytest.mark.parametrize("first_position", [0, 8192 - 128, 16384 - 256])
def test_distance_scores_match_alibi_up_to_the_exact_limit(first_position):
    positions = first_position + torch.arange(256)
    expected = torch.tensor([1 / 4, 1 / 32, 0])[:, None, None] * (positions - positions[:, None])
    actual = compute_distance_scores(positions)[1:]
    assert_close(actual.clamp(min=-MAX_EXACT_PENALTY).tril(), expected.clamp(min=-MAX_EXACT_PENALTY).tril())


def test_bfloat16_preserves_distance_scores_across_every_carry():
    positions = torch.tensor([2**bit + offset for bit in range(2, 15) for offset in range(-2, 2)][:-2])
    future = torch.full((len(positions), len(positions)), -torch.inf).triu(1)
    actual, expected = (
        (compute_distance_scores(positions, dtype) + future).softmax(-1) for dtype in (torch.bfloat16, torch.float32)
    )
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


def test_backward_works_after_a_first_forward_in_inference_mode():
    model = tiny_walsh(**DISTANCE_FIELDS, max_position_embeddings=32)  # a shape whose tables no other test caches
    with torch.inference_mode():
        model(IDS)
    model(IDS, labels=IDS).loss.backward()
    has_gradient = model.model.layers[0].self_attn.q_proj.weight.grad.any(1)
    assert has_gradient.tolist() == ([False] * 6 + [True] * 6) * 4


def test_deepnet_initialisation():
    torch.manual_seed(0)
    layer = WalshForCausalLM(WalshConfig(hidden_size=128, intermediate_size=384, num_hidden_layers=2)).model.layers[0]
    beta = 16**-0.25
    for linear, gain in ((layer.self_attn.q_proj, 1), (layer.self_attn.v_proj, beta), (layer.down_proj, beta)):
        assert linear.weight.std().item() == pytest.approx(gain * (2 / sum(linear.weight.shape)) ** 0.5, rel=0.03)


def test_resize_keeps_the_old_logits():
    model = tiny_walsh()
    before = model(IDS).logits
    model.resize_token_embeddings(100, mean_resizing=False)
    assert model(IDS, labels=IDS).logits.shape[-1] == 100
    assert_close(model(IDS).logits[..., :97], before)


@pytest.mark.parametrize("name", ["dtype", "torch_dtype"])
def test_loading_options(tmp_path, name):
    model = tiny_walsh()
    model.save_pretrained(tmp_path)
    loaded = WalshForCausalLM.from_pretrained(tmp_path, device_map="auto", **{name: torch.bfloat16})
    logits = loaded(IDS.to(loaded.device)).logits
    assert logits.dtype == torch.bfloat16
    torch.testing.assert_close(logits.float().cpu(), model(IDS).logits, atol=0.3, rtol=0.1)


def test_layers_offloaded_to_disk(tmp_path, config_fields):
    model = tiny_walsh(**config_fields)
    model.save_pretrained(tmp_path)
    places = {"model.embed_tokens": "cpu", "model.layers.0": "cpu", "model.layers.1": "disk", "lm_head": "cpu"}
    loaded = WalshForCausalLM.from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "offload")
    assert torch.equal(loaded.generate(IDS, max_new_tokens=4), model.generate(IDS, max_new_tokens=4))


def test_a_folder_works_in_a_process_without_this_package(tmp_path):
    model = tiny_walsh()
    model.save_pretrained(tmp_path / "walsh")
    code = f"""
import torch
from transformers import AutoModel, AutoModelForCausalLM
assert type(AutoModel.from_pretrained("walsh", trust_remote_code=True)).__name__ == "WalshModel"
model = AutoModelForCausalLM.from_pretrained("walsh", trust_remote_code=True)
print(model.generate(torch.tensor({IDS.tolist()}), max_new_tokens=4).tolist())
"""
    assert json.loads(run_python(tmp_path, code)) == model.generate(IDS, max_new_tokens=4).tolist()


@pytest.mark.parametrize("position", [-1, 256])
def test_a_position_out_of_range_is_an_error(position):
    with pytest.raises(ValueError, match="from 0 to 255"):
        tiny_walsh()(IDS[:, :1], position_ids=torch.tensor([[position]]))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"hidden_size": 8, "num_attention_heads": 2}, "hidden_size 8 is too small"),
        ({"hidden_size": 100}, "not a multiple"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"position_rows": [1, 2]}, "14 different rows"),
        ({"position_rows": [1] * 14}, "14 different rows"),
        ({"position_bits": "gray"}, "position_bits"),
        ({"distance_channels": True, "num_attention_heads": 256}, "distance_channels=True needs .* >= 15"),
    ],
)
def test_a_bad_config_is_named(fields, message):
    with pytest.raises(ValueError, match=message):
        WalshConfig(**fields)


@pytest.mark.needs_hardware
@pytest.mark.skipif(torch.cuda.is_available(), reason="flash attention may run here")
def test_flash_attention_is_refused_where_it_cannot_run():
    with pytest.raises((ImportError, ValueError), match=r"(?i)flash"):
        tiny_walsh(attn_implementation="flash_attention_2")
