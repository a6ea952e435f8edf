import json
import os
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from samples import folder_from, run_python, tiny_walsh

from longreach.cli.main import main
from longreach.convert.walsh.conventions import PARAGRAPH
from longreach.modeling_walsh import WalshForCausalLM

IDS = torch.arange(3, 43)[None]
RENAMES = {
    "model.embed_tokens": "embedding",
    "lm_head": "output_projection",
    "model.layers": "layer_stack.layers",
    "self_attn.o_proj": "attention.output_linear",
    "self_attn.q_proj": "attention.in_proj",
    "up_proj": "feedforward.linear1",
    "down_proj": "feedforward.linear2",
    "attention_norm": "norm1",
    "mlp_norm": "norm2",
}


def write_original(model, folder, by_heads=False, file="model.safetensors", shards=1, edit=None):
    """Saves a model as the 1.7B is saved, with code beside it that must never run."""
    config, ours, theirs = model.config, model.state_dict(), {}
    for name, tensor in ours.items():
        if "q_proj" in name:
            parts = [ours[name.replace("q_proj", part)] for part in ("q_proj", "k_proj", "v_proj")]
            pieces = [part.chunk(config.num_attention_heads if by_heads else 1) for part in parts]
            tensor = torch.cat([piece for trio in zip(*pieces, strict=True) for piece in trio])
        if "k_proj" not in name and "v_proj" not in name:
            theirs["transformer_head." + re.sub("|".join(RENAMES), lambda found: RENAMES[found[0]], name)] = tensor
    if edit:
        edit(theirs)

    folder.mkdir()
    weight_map = {name: file if shards == 1 else f"{i % shards}-{file}" for i, name in enumerate(theirs)}
    for shard in set(weight_map.values()):
        save = torch.save if file.endswith(".bin") else save_file
        save({name: tensor for name, tensor in theirs.items() if weight_map[name] == shard}, folder / shard)
    if shards > 1:
        (folder / f"{file}.index.json").write_text(json.dumps({"weight_map": weight_map}))
    fields = {name: getattr(config, name) for name in ("vocab_size", "num_hidden_layers", "num_attention_heads")}
    fields |= {"d_embed": config.hidden_size, "dim_feedforward": config.intermediate_size}
    fields |= {"max_sequence_length": config.max_position_embeddings, "model_type": "walsh-causal-v1"}
    (folder / "config.json").write_text(json.dumps(fields | {"auto_map": {"AutoConfig": "theirs.Config"}}))
    (folder / "theirs.py").write_text("raise SystemExit('the source was run')")
    return folder


def convert(source, out, *options):
    return main(["convert", "walsh", str(source), str(out), *map(str, options)])


def trained(tokenizer, **conventions):
    """A model this small cannot learn English in seconds, so it learns the paragraph that is scored."""
    torch.manual_seed(0)
    model = WalshForCausalLM(tiny_walsh(vocab_size=400, hidden_size=64, intermediate_size=128, **conventions).config)
    batch = torch.tensor([tokenizer.encode(PARAGRAPH)[:256]])
    optimiser = torch.optim.AdamW(model.parameters(), 3e-3)
    for _ in range(150):
        model(batch, labels=batch).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    return model.eval()


@pytest.mark.parametrize("backend", ["sdpa", "eager"])
@pytest.mark.parametrize("file", ["expected.safetensors", "expected-high-positions.safetensors"])
def test_the_authors_own_logits(tmp_path, backend, file):
    fixture = folder_from("WALSH_FIXTURE", "a forgather export and its expected logits")
    assert convert(fixture, tmp_path) == 0
    inputs = load_file(fixture / file)
    expected = inputs.pop("logits")
    logits = WalshForCausalLM.from_pretrained(tmp_path, attn_implementation=backend)(**inputs).logits
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize("shards", [1, 3])
def test_each_kind_of_file(tmp_path, capsys, file, shards):
    model = tiny_walsh()
    assert convert(write_original(model, tmp_path / "source", file=file, shards=shards), tmp_path / "out") == 0
    assert "not tested" in capsys.readouterr().out
    assert torch.equal(WalshForCausalLM.from_pretrained(tmp_path / "out")(IDS).logits, model(IDS).logits)


def test_a_pickle_from_before_torch_used_zip_is_refused(tmp_path, capsys):
    file = write_original(tiny_walsh(), tmp_path / "source", file="pytorch_model.bin") / "pytorch_model.bin"
    torch.save(torch.load(file), file, _use_new_zipfile_serialization=False)
    assert convert(tmp_path / "source", tmp_path / "out") == 1
    assert "before torch 1.6" in capsys.readouterr().err


@pytest.mark.parametrize("leftover", ["special_tokens_map.json", "added_tokens.json", "merges.txt"])
def test_a_tokenizers_leftover_file_is_not_a_tokenizer(tmp_path, leftover):
    (write_original(tiny_walsh(), tmp_path / "source") / leftover).write_text("{}")
    assert convert(tmp_path / "source", tmp_path / "out") == 0


def test_a_folder_without_a_tokenizer_exports(tmp_path, capsys):
    model = tiny_walsh()
    assert convert(write_original(model, tmp_path / "source"), tmp_path / "out") == 0
    assert main(["export", str(tmp_path / "out"), str(tmp_path / "again")]) == 0
    assert torch.equal(WalshForCausalLM.from_pretrained(tmp_path / "again")(IDS).logits, model(IDS).logits)
    assert main(["generate", str(tmp_path / "again"), "--instruction", "Hello"]) == 1
    assert capsys.readouterr().err.endswith("has no tokenizer files\n")


def test_a_converted_folder_loads_without_this_package(tmp_path):
    model = tiny_walsh()
    assert convert(write_original(model, tmp_path / "source", shards=3), tmp_path / "out") == 0
    code = f"""
import torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained("out", trust_remote_code=True)
print(model.generate(torch.tensor({IDS.tolist()}), max_new_tokens=4).tolist())
"""
    assert json.loads(run_python(tmp_path, code)) == model.generate(IDS, max_new_tokens=4).tolist()


@pytest.mark.parametrize(
    ("conventions", "by_heads"),
    [({}, False), ({"position_bits": "centered", "position_gain": 1.0, "residual_scale": 1.0}, True)],
    ids=["the card's", "others"],
)
def test_scoring_finds_a_trained_models_conventions(tmp_path, small_tokenizer, capsys, conventions, by_heads):
    model = trained(small_tokenizer, **conventions)
    source = write_original(model, tmp_path / "source", by_heads)
    small_tokenizer.save_pretrained(source)
    assert convert(source, tmp_path / "out") == 0
    assert "scored best" in capsys.readouterr().out
    assert torch.equal(WalshForCausalLM.from_pretrained(tmp_path / "out")(IDS).logits, model(IDS).logits)


def test_conventions_that_score_alike_are_not_guessed(tmp_path, small_tokenizer, capsys):
    model = trained(small_tokenizer)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.data.zero_()  # so that the order of q, k and v cannot show
    source = write_original(model, tmp_path / "source")
    small_tokenizer.save_pretrained(source)
    assert convert(source, tmp_path / "out") == 1
    assert "qkv_layout blocks or heads" in capsys.readouterr().err


def test_an_untrained_model_is_refused_unless_scoring_is_skipped(tmp_path, small_tokenizer, capsys):
    model = tiny_walsh(vocab_size=400, position_gain=0.7, embedding_scale=2.0)
    source = write_original(model, tmp_path / "source")
    small_tokenizer.save_pretrained(source)
    assert convert(source, tmp_path / "out") == 1
    assert "under no convention" in capsys.readouterr().err
    assert convert(source, tmp_path / "out", "--no-score", "--position-gain", 0.7, "--embedding-scale", 2) == 0
    assert torch.equal(WalshForCausalLM.from_pretrained(tmp_path / "out")(IDS).logits, model(IDS).logits)
    assert (tmp_path / "out/tokenizer.json").exists()


class Payload:
    def __reduce__(self):
        return pytest.fail, ("code was unpickled",)


@pytest.mark.parametrize(
    ("file", "edit", "message"),
    [
        ("model.safetensors", lambda tensors: tensors.update(extra=torch.ones(1)), "dropped: extra"),
        ("model.safetensors", lambda tensors: tensors.pop("transformer_head.embedding.weight"), "lacks tensors: trans"),
        ("model.safetensors", lambda t: t.update({"transformer_head.embedding.weight": torch.ones(2)}), "do not fit"),
        ("pytorch_model.bin", lambda tensors: tensors.update(extra=Payload()), "never unpickled"),
        ("model.safetensors", None, "damaged"),
        ("pytorch_model.bin", None, "damaged"),
        ("other.safetensors", lambda tensors: None, "has no model.safetensors"),
    ],
)
def test_a_bad_source_gets_one_line_and_no_folder(tmp_path, capfd, file, edit, message):
    source = write_original(tiny_walsh(), tmp_path / "source", file=file, edit=edit)
    if edit is None:
        os.truncate(source / file, 20_000)
    assert convert(source, tmp_path / "out") == 1
    (line,) = capfd.readouterr().err.splitlines()
    assert message in line
    assert list(tmp_path.iterdir()) == [source]


def test_a_foreign_checkpoint_is_refused(stock_folder, tmp_path, capsys):
    assert convert(stock_folder, tmp_path / "out") == 1
    assert "not walsh-causal-v1" in capsys.readouterr().err
