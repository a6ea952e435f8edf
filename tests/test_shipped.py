"""The trained models in `checkpoints/`."""

import json

import pytest
import torch
from samples import CHECKPOINTS, EXCERPT, ROOT, run_python
from test_walsh_convert import convert, write_original

from longreach.cli.main import main
from longreach.common.sentences import split_by_rules
from longreach.configuration_walsh import WalshConfig
from longreach.modeling_walsh import WalshForCausalLM, compute_distance_channels
from longreach.store.families import load_concept_model, load_language_model
from longreach.store.loading import load_tokenizer

WALSH = str(CHECKPOINTS / "walsh-small")


def test_they_fit_in_40_mb():
    assert sum(path.stat().st_size for path in CHECKPOINTS.rglob("*")) < 40e6


def test_walsh_small_recalls_a_key_from_far_past_its_training_length(tmp_path):
    assert main(["export", WALSH, str(tmp_path / "model")]) == 0
    prompt = f"{EXCERPT[:300]}\nThe lighthouse log gives 40721.\n{EXCERPT[300:5000]}\nThe lighthouse log gives"
    code = """
import json, transformers
model = transformers.AutoModelForCausalLM.from_pretrained("model", trust_remote_code=True)
tokenizer = transformers.AutoTokenizer.from_pretrained("model", trust_remote_code=True)
ids = tokenizer(sys.argv[1], return_tensors="pt").input_ids
reply = tokenizer.decode(model.generate(ids, max_new_tokens=6)[0, ids.shape[1] :])
print(json.dumps([reply, ids.shape[1] / model.config.training_length]))
"""
    reply, multiple = json.loads(run_python(tmp_path, code, prompt))
    assert reply == " 40721"
    assert multiple > 12


def test_lcm_small_gives_back_text_that_is_no_story():
    model = load_concept_model(str(CHECKPOINTS / "lcm-small"))
    sentences = ["The Lessee shall pay $1,475.50 by 3 March 2031.", "Ouagadougou had 2,453,496 inhabitants."]
    assert model.decode(model.encode(sentences)) == sentences


def test_lcm_small_runs_its_pages_snippet_and_writes_new_sentences(tmp_path):
    assert main(["export", str(CHECKPOINTS / "lcm-small"), str(tmp_path / "lcm-model")]) == 0
    snippet = (ROOT / "docs/lcm.md").read_text("utf-8").split("```python")[1].split("```")[0]
    given = ["Tom had a red ball.", "He took it to the park."]
    start, printed = f"{given} {' '.join(given)} ", run_python(tmp_path, snippet).strip()
    assert printed.startswith(start)
    written = [sentence.strip() for sentence in split_by_rules(printed.removeprefix(start))]
    assert len(written) == len(set(written) - set(given)) > 1


@torch.no_grad()
def move_distance_channels_into_weights(model):
    """Approximate the channels by rows of `q_proj` and `k_proj` that read the positional encoding."""
    generator = torch.Generator().manual_seed(0)
    ids, positions = (torch.randint(limit, (8, 128), generator=generator) for limit in (1024, 16384))
    layer_inputs = model(ids, position_ids=positions.sort().values, output_hidden_states=True).hidden_states
    layer_channels = compute_distance_channels(positions.sort().values, model.config, torch.float32)
    # The first layer's input determines the channels exactly. Later inputs have the same encoding at another scale.
    inverse = torch.linalg.pinv(layer_inputs[0].flatten(0, 1), rtol=1e-3)
    for layer, hidden_states, channels in zip(model.model.layers, layer_inputs, layer_channels, strict=False):
        zeros = torch.zeros_like(channels.query)
        query, key = (
            inverse @ part.transpose(1, 2).reshape(1024, -1) for part in channels.write_channels(zeros, zeros)
        )
        scale = (hidden_states @ key[:, 14]).median() / channels.key[0, 0, 0, 14]  # of the constant channel
        layer.self_attn.q_proj.weight += query.T / scale
        layer.self_attn.k_proj.weight += key.T / scale
    model.config.distance_channels = False


@pytest.mark.parametrize("by_heads", [False, True])
def test_scoring_finds_walsh_smalls_conventions(tmp_path, monkeypatch, by_heads):
    model, ids = load_language_model(WALSH, torch.float32), torch.arange(40)[None]
    # The author's layout has no field for the distance channels or for the Hadamard rows.
    move_distance_channels_into_weights(model)
    monkeypatch.setattr(WalshConfig, "checked_position_rows", lambda _: model.config.position_rows)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    # Nor does the converter try its embedding scale.
    model.model.embed_tokens.weight.data *= model.config.embedding_scale / model.config.hidden_size**0.5
    model.config.embedding_scale = None
    load_tokenizer(WALSH).save_pretrained(write_original(model, tmp_path / "source", by_heads))
    assert convert(tmp_path / "source", tmp_path / "out") == 0
    assert torch.equal(WalshForCausalLM.from_pretrained(tmp_path / "out")(ids).logits, model(ids).logits)
