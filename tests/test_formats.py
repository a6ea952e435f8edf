"""What earlier releases saved still opens, and gives what it gave. Never rewrite a folder of `formats/`: add one."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from samples import QUESTION, STORY, run

from longreach.convert.any_model import load_any
from longreach.data.chat import chat_prompt
from longreach.grouping.retrieval.token_table import Flag
from longreach.modeling_walsh import WalshForCausalLM
from longreach.store.walsh_weights import migrate_guarded_model

FORMATS = Path(__file__).with_name("formats")
VERSIONS = [FORMATS / "1", FORMATS / "2"]  # these contain every family. Format 3 contains only what it changed.
GUARDED_WALSH = "walsh-guarded-format-2"
MODELS = ("grouped", "grouped-checkpoint", "walsh", "lcm")


def fingerprint(name):
    model, tokenizer = load_any(name, torch.float32)
    if tokenizer is None:
        outputs = model(model.encode(["It was.", "We ran."])[None])
    elif name.startswith("walsh"):
        outputs = model(torch.arange(9)[None]).logits
    elif name == "merging":
        ids = chat_prompt(tokenizer, "Summarise this.", STORY[:1500]).input_ids
        outputs = model(ids, prompt_length=ids.shape[1], group_ratio=2).logits
    else:  # `words` reads the front layer and the table, and its groups do not move when scoring is tuned
        ids = chat_prompt(tokenizer, QUESTION, STORY[:1500]).input_ids
        outputs = model(ids, prompt_length=ids.shape[1], group_policy="words").logits
    return outputs[0, -1, :8].tolist()


@pytest.fixture(params=VERSIONS, ids=lambda path: path.name)
def saved(request, tmp_path, monkeypatch):
    monkeypatch.chdir(folder := shutil.copytree(request.param, tmp_path / "saved"))
    return folder


@pytest.mark.parametrize("name", MODELS)
def test_a_model_gives_what_it_gave(saved, name):
    assert fingerprint(name) == pytest.approx(json.loads((saved / "expected.json").read_text())[name], abs=1e-3)


@pytest.mark.parametrize("saved", VERSIONS[1:], ids=lambda path: path.name, indirect=True)
def test_a_model_that_merges_gives_what_it_gave(saved):
    test_a_model_gives_what_it_gave(saved, "merging")


@pytest.mark.parametrize("saved", [FORMATS / "3"], ids=["3"], indirect=True)
@pytest.mark.parametrize("name", ["walsh", GUARDED_WALSH])
def test_walsh_with_distance_channels_reproduces_saved_logits(saved, name):
    test_a_model_gives_what_it_gave(saved, name)


def test_export_migrates_a_guarded_walsh_model(tmp_path):
    assert run("export", FORMATS / "3" / GUARDED_WALSH, tmp_path / "exported") == 0
    config = json.loads((tmp_path / "exported/config.json").read_text())
    assert (config["format_version"], config["distance_channels"], config["guards_position_code"]) == (3, True, False)
    actual, expected, original = (
        load_file(directory / "model.safetensors")
        for directory in (tmp_path / "exported", FORMATS / "3/walsh", FORMATS / "3" / GUARDED_WALSH)
    )
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)
    name = "model.layers.0.self_attn.q_proj.weight"
    assert actual[name].abs().max() < 1 < original[name].abs().max()


@pytest.mark.parametrize("is_fine_tuned", [False, True])
@torch.no_grad()
def test_migration_rescales_amplifier_neurons_only_if_that_preserves_logits(is_fine_tuned):
    model = WalshForCausalLM.from_pretrained(FORMATS / "3" / GUARDED_WALSH, dtype=torch.float32)
    layer, ids = model.model.layers[0], torch.arange(9)[None]
    layer.up_proj.weight[:14] /= 256
    layer.down_proj.weight[:, :14] *= 256
    layer.up_proj.bias[0] += 0.01 * is_fine_tuned
    expected = model(ids).logits
    migrate_guarded_model(model)
    torch.testing.assert_close(model(ids).logits, expected, atol=1e-4, rtol=0)
    assert (layer.down_proj.weight.abs().max() > 1) == is_fine_tuned


def test_a_sentence_encoder_gives_what_it_gave(saved):
    encoder = load_any("grouped", torch.float32)[0].model.grouper.encoder
    expected = json.loads((saved / "expected.json").read_text()).get("encoder")
    ours = encoder and encoder.embed([QUESTION])[0].tolist()
    assert ours == pytest.approx(expected, abs=0.02)  # some processors encode in bfloat16


def test_a_folder_without_the_focus_flag_gets_it_from_export(saved):
    assert run("export", "grouped", "exported") == 0
    tensors = load_file("exported/model.safetensors")
    flags = torch.cat([tensors[f"model.grouper.table.{name}"] for name in ("flags", "phrase_flags")])
    assert (flags & Flag.NO_FOCUS).any()


def test_prepared_data_still_trains(saved):
    assert run("train", "grouped", "grouped", "one", "--prepared", "prepared-grouped", "--epochs", 1) == 0
    assert run("train", "lcm", "two", "--prepared", "prepared-lcm", "--steps", 1, "--width", 8) == 0


@pytest.mark.parametrize("name", MODELS)
def test_a_newer_format_is_refused(saved, name):
    config = saved / name / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"format_version": 999}))
    with pytest.raises(ValueError, match="newer release"):
        load_any(name)
