"""Times Walsh beside transformers' OPT of the same shape, on random weights, and beside the device's own limits."""

import sys
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn
from transformers import CompileConfig, OPTConfig, OPTForCausalLM, PreTrainedModel, PreTrainedTokenizerBase

from longreach.common.errors import InputError
from longreach.configuration_walsh import WalshConfig
from longreach.data.tokens import train_tokenizer
from longreach.evals.speed.race import LONGREACH, Figures, Run, race, race_commands, text_pipeline
from longreach.modeling_walsh import WalshForCausalLM

HEAD_WIDTH = 64
DECODING_PROMPT = 8  # tokens: so few that nearly all the time is decoding
WORD = " walsh"  # one token
STOCK_SCRIPT = """
import sys
from transformers import pipeline
folder, text, tokens, device = sys.argv[1:]
print(pipeline("text-generation", folder, device=device)(text, max_new_tokens=int(tokens), do_sample=False))
"""


def random_twins(width: int, layers: int, device: torch.device, dtype: torch.dtype) -> list[PreTrainedModel]:
    shape = {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": max(width // HEAD_WIDTH, 1)}
    config = WalshConfig(**shape, intermediate_size=4 * width)
    shape |= {name: getattr(config, name) for name in ("vocab_size", "max_position_embeddings", "tie_word_embeddings")}
    like_walsh = {"activation_function": "gelu", "do_layer_norm_before": False, "dropout": 0.0, "eos_token_id": None}
    with device:
        rival = OPTForCausalLM._from_config(OPTConfig(**shape, **like_walsh, ffn_dim=4 * width), dtype=dtype)
        return [WalshForCausalLM._from_config(config, dtype=dtype).eval(), rival.eval()]


@dataclass(frozen=True)
class WalshBench:
    """Each `time_` method gives rows of the report."""

    walsh: PreTrainedModel
    opt: PreTrainedModel
    tokens: int
    new_tokens: int
    batch_size: int
    rounds: int

    def time_generate(self) -> dict[str, Figures]:
        return {
            "prefill": self._race(*(self._write(model, self.tokens, 1) for model in (self.walsh, self.opt))),
            "decoding": self._race_decoding(self._decode(self.walsh), self._decode(self.opt)),
        }

    def time_training(self) -> dict[str, Figures]:
        return {"training step": self._race_training(self.walsh, self.opt)}

    def time_int8(self) -> dict[str, Figures]:
        if self.walsh.device.type != "cpu":
            raise InputError("int8 is timed on the CPU: give --device cpu")
        small = torch.ao.quantization.quantize_dynamic(self.walsh, {nn.Linear})
        return {"decoding, int8": self._race(self._decode(small), self._decode(self.opt))}

    def time_compiled(self) -> dict[str, Figures]:
        """On an accelerator a static cache alone makes `generate` compile, with CUDA graphs. A CPU must be told to."""
        settings = CompileConfig()
        settings._compile_all_devices = True
        ours, theirs = (
            self._decode(model, cache_implementation="static", compile_config=settings)
            for model in (self.walsh, self.opt)
        )
        return {
            "decoding, compiled": self._race_decoding(ours, self._decode(self.opt)),
            "decoding, both compiled": self._race_decoding(ours, theirs),
            "training step, both compiled": self._race_training(torch.compile(self.walsh), torch.compile(self.opt)),
        }

    def time_pipeline(self) -> dict[str, Figures]:
        pipelines = (text_pipeline(model, self._tokenizer) for model in (self.walsh, self.opt))
        options = {"max_new_tokens": self.new_tokens, "do_sample": False}
        return {"pipeline": self._race(*(partial(run, WORD * self.tokens, **options) for run in pipelines))}

    def time_command(self) -> dict[str, Figures]:
        """From start to exit, beside a script that runs OPT through `pipeline`."""
        text, device = WORD * self.tokens, self.walsh.device
        with TemporaryDirectory() as scratch:
            for model, folder in ((self.walsh, ours := Path(scratch, "a")), (self.opt, theirs := Path(scratch, "b"))):
                model.save_pretrained(folder)
                self._tokenizer.save_pretrained(folder)
            command = [*LONGREACH, "generate", ours, "--instruction", text, "--no-sample", "--device", device]
            script = [sys.executable, "-c", STOCK_SCRIPT, theirs, text, self.new_tokens, device]
            return {"command": race_commands([*command, "--max-new-tokens", self.new_tokens], script, self.rounds)}

    def _race(self, ours: Run, rival: Run) -> Figures:
        return race(ours, rival, self.rounds, self.walsh.device)

    def _race_decoding(self, ours: Run, rival: Run) -> Figures:
        figures = self._race(ours, rival)
        rate = self.new_tokens * self._weights * self.walsh.dtype.itemsize / figures["seconds"]["ours"]
        return figures | {"bytes_per_second": round(rate), "share_of_bandwidth": round(rate / self._limits[0], 3)}

    def _race_training(self, *models: Any) -> Figures:
        ids = self._ids(self.batch_size, self.tokens)

        def step(model: PreTrainedModel, optimizer: torch.optim.Optimizer) -> None:
            model.train()(ids, labels=ids, use_cache=False).loss.backward()
            optimizer.step()
            model.eval().zero_grad()

        # At a rate of 0 the work is the same, and the weights stay as the other rows need them.
        figures = self._race(*(partial(step, m, torch.optim.AdamW(m.parameters(), lr=0, fused=True)) for m in models))
        attention = self.tokens * self.walsh.config.hidden_size * self.walsh.config.num_hidden_layers
        rate = 6 * ids.numel() * (self._weights + attention) / figures["seconds"]["ours"]
        return figures | {"operations_per_second": round(rate), "share_of_arithmetic": round(rate / self._limits[1], 3)}

    def _decode(self, model: PreTrainedModel, **options: Any) -> Run:
        return self._write(model, DECODING_PROMPT, self.new_tokens, **options)

    def _write(self, model: PreTrainedModel, given: int, written: int, **options: Any) -> Run:
        ids = self._ids(1, given)
        options |= {"attention_mask": torch.ones_like(ids), "max_new_tokens": written, "do_sample": False}
        return partial(model.generate, ids, **options)

    def _ids(self, *shape: int) -> Tensor:
        return torch.randint(2, self.walsh.config.vocab_size, shape, device=self.walsh.device)

    @cached_property
    def _tokenizer(self) -> PreTrainedTokenizerBase:
        return train_tokenizer([WORD * 2], self.walsh.config.vocab_size)

    @cached_property
    def _weights(self) -> int:
        return sum(layer.weight.numel() for layer in self.walsh.modules() if isinstance(layer, nn.Linear))

    @cached_property
    def _limits(self) -> tuple[float, float]:
        """The bytes per second of a plain sum over a large array, and the operations of a large matrix product."""
        device, dtype = self.walsh.device, self.walsh.dtype
        side = 2048 if device.type == "cpu" else 8192
        array = torch.ones(32, side, side, device=device, dtype=dtype)
        matrix = torch.randn(side, side).to(device, dtype)
        reading, multiplying = self._race(array.sum, lambda: matrix @ matrix)["seconds"].values()
        return array.nbytes / reading, 2 * side**3 / multiplying
