"""The reference's set-up, by its documented command: wtpsplit and SONAR's port classes, on tiny models."""

import json
import shlex

import pytest
from huggingface_hub import constants
from samples import ROOT, download_or_skip, overlay, run_python, train_tokenizer, write_rows
from transformers import M2M100Config, M2M100ForConditionalGeneration

from longreach.configuration_lcm import LCMConfig
from longreach.lcm import splitters
from longreach.modeling_lcm import END_OF_TEXT
from longreach.train.lcm.concepts import PreparedConcepts

WITH_A_TINY_SAT = """
import numpy as np, onnx, onnx.parser, transformers, wtpsplit.configs
del sys.modules["longreach"]
from longreach.lcm import splitters
from longreach.cli.main import main

# Its only opinion is that a semicolon ends a sentence.
tokenizer = transformers.AutoTokenizer.from_pretrained(splitters.SAT_TOKENIZER)
table = np.full((len(tokenizer), 1), -9, np.float16)
table[tokenizer.convert_tokens_to_ids(";")] = 9
graph = onnx.parser.parse_model('''<ir_version: 8, opset_import: ["" : 17]>
    sat (int64[B, T] input_ids, float16[B, T] attention_mask) => (float16[B, T, 1] logits) {
        logits = Gather(table, input_ids)
    }''')
graph.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
wtpsplit.configs.SubwordXLMConfig(num_labels=1).save_pretrained("sat")
onnx.save(graph, "sat/model_optimized.onnx")
splitters.SAT_MODEL = "sat"

assert main(sys.argv[1:]) == 0
assert main(["generate", "run", "--instruction", "It rained; we left.", "--concepts", "1", "--json"]) == 0
"""


def write_ports(folder):
    """Under their Hub names, since a folder of that name comes first."""
    config, tokenizer = LCMConfig(), train_tokenizer(None, ("eng_Latn", "</s>"))
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    sizes = {f"{side}_{name}": size for name, size in sizes.items() for side in ("encoder", "decoder")}
    ids = {"pad_token_id": 0, "eos_token_id": tokenizer.eos_token_id, "decoder_start_token_id": tokenizer.eos_token_id}
    port = M2M100ForConditionalGeneration(
        M2M100Config(vocab_size=len(tokenizer), d_model=config.concept_size, **ids, **sizes)
    )
    port.save_pretrained(folder / config.sonar_decoder)
    port.model.encoder.save_pretrained(folder / config.sonar_encoder)
    tokenizer.save_pretrained(folder / config.sonar_encoder)


@pytest.mark.real_weights
def test_one_command_splits_by_sat_embeds_by_sonar_and_trains(tmp_path):
    download_or_skip(splitters.SAT_TOKENIZER)
    write_ports(tmp_path)
    write_rows(tmp_path / "stories.jsonl", [{"text": "A title\n\nThe cat\nSat down; it slept."}] * 2)
    lines = (ROOT / "docs/lcm.md").read_text("utf-8").splitlines()
    command = [*shlex.split(next(line for line in lines if "--codec sonar" in line))[1:], "--steps", "2"]
    cached = {"HF_HOME": constants.HF_HOME}
    printed = run_python(tmp_path, WITH_A_TINY_SAT, *command, python=overlay("recipes"), environment=cached)

    _, sentences = PreparedConcepts(tmp_path / "prepared", LCMConfig().concept_size)[0]
    assert sentences == ["A title", "The cat Sat down;", "it slept.", END_OF_TEXT]
    assert json.loads(printed.splitlines()[-1])["grouped_tokens"] == 2
