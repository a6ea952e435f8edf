"""Times a grouped model beside the stock class with the same weights."""

import copy
import statistics
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache, PreTrainedModel, PreTrainedTokenizerBase

from longreach.common.errors import InputError
from longreach.common.kv_cache import crop_cache
from longreach.common.tensor_ops import get_common_prefix_length
from longreach.convert.grouped import complete_token_table, describe_tokenizer
from longreach.convert.serving import stock_twin
from longreach.data.chat import chat_prompt, with_document
from longreach.data.tokens import train_tokenizer
from longreach.evals.speed.race import LONGREACH, Figures, Run, race, race_commands, spread, text_pipeline
from longreach.evals.speed.timing import TimedReply, allocated_peak, timed_generate
from longreach.modeling_grouped_qwen3 import GroupedQwen3ForCausalLM

QWEN3_SHAPE = {"vocab_size": 151_936, "hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28}
QWEN3_SHAPE |= {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 2**18}
WHOLE_TEXT_REQUESTS = ("Summarise this text.", "Rewrite this text in plain English.")
EARLIER_QUESTION = "Where does the first conversation take place?"
SCALING_TOKENS, SCALING_POSITIONS = (6_000, 60_000), 400


def random_qwen3(document: str, dtype: torch.dtype | str) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Qwen3-0.6B's shape, with a tokenizer trained on the document, so that nothing is downloaded."""
    tokenizer = train_tokenizer([document], QWEN3_SHAPE["vocab_size"])
    config = GroupedQwen3ForCausalLM.config_class(**QWEN3_SHAPE, tie_word_embeddings=True)
    describe_tokenizer(config, tokenizer)
    model = GroupedQwen3ForCausalLM._from_config(config, dtype=dtype).eval()
    complete_token_table(model.model, lambda: tokenizer)
    return model, tokenizer


@dataclass(frozen=True)
class GroupingBench:
    """Each `time_` method gives rows of the report, for prompts of that many tokens."""

    source: str
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    instruction: str
    document: str
    new_tokens: int
    batch_size: int
    rounds: int
    stock_dtype: str | None = None  # if the rival is not to share the model's tensors
    warm_up: bool = True
    decode_int8: bool = False

    def time_generate(self, tokens: int) -> dict[str, Figures]:
        runs = self._race_replies(self._prompt(tokens))[1]

        def medians(figure: str) -> dict[str, float]:
            return {name: round(statistics.median(getattr(run, figure) for run in runs[name]), 4) for name in runs}

        pairs = list(zip(*runs.values(), strict=True))
        first = {"speedup": spread(rival.first_token_seconds / own.first_token_seconds for own, rival in pairs)}
        later = {"speedup": spread(own.tokens_per_second / rival.tokens_per_second for own, rival in pairs)}
        sizes = {name: medians(name) for name in ("positions", "cache_bytes", "peak_memory_bytes")}
        plan = runs["ours"][-1].plan
        sizes["dropped_tokens"] = {"ours": int(plan.folded.sum()) if plan else 0, "rival": 0}
        return {
            f"first token, {tokens} tokens": first | {"seconds": medians("first_token_seconds")} | sizes,
            f"decoding, {tokens} tokens": later | {"tokens_per_second": medians("tokens_per_second")},
        }

    def time_mixed(self, tokens: int) -> dict[str, Figures]:
        """First tokens for the instruction, a summary and a rewrite, each from nothing, and their total."""
        rows: dict[str, Figures] = {}
        for request in (self.instruction, *WHOLE_TEXT_REQUESTS):
            ids = self._prompt(tokens, request)
            ours, rival = (partial(timed_generate, model, ids, max_new_tokens=1) for model in (self.model, self._stock))
            rows[f"{request} {tokens} tokens"] = race(
                ours, rival, self.rounds, self.model.device, warm_up=self.warm_up and not rows
            )
        seconds = {name: sum(row["seconds"][name] for row in rows.values()) for name in ("ours", "rival")}
        total = {"speedup": spread([seconds["rival"] / seconds["ours"]]), "seconds": seconds}
        return rows | {f"all three, {tokens} tokens": total}

    def time_reuse(self, tokens: int) -> dict[str, Figures]:
        """The first token of a second question. Each model reuses the cache of its first question on the document."""
        ids, earlier_ids = self._prompt(tokens), self._prompt(tokens, EARLIER_QUESTION)
        cache, base_cache = DynamicCache(), DynamicCache()
        common_length = get_common_prefix_length(ids[0], earlier_ids[0])
        timed_generate(self._stock, earlier_ids, max_new_tokens=1, cache=base_cache)

        def restore_caches() -> None:
            timed_generate(self.model, earlier_ids, max_new_tokens=1, cache=cache)
            crop_cache(base_cache, common_length)

        candidate = partial(timed_generate, self.model, ids, max_new_tokens=1, cache=cache)
        baseline = partial(timed_generate, self._stock, ids, max_new_tokens=1, cache=base_cache)
        metrics = race(candidate, baseline, self.rounds, self.model.device, restore_caches)
        return {f"a second request, {tokens} tokens": metrics}

    def time_pipeline(self, tokens: int) -> dict[str, Figures]:
        text = with_document(self._cut_document(tokens), self.instruction)
        prompt = text if self.tokenizer.chat_template is None else [{"role": "user", "content": text}]
        pipelines = (text_pipeline(model, self.tokenizer) for model in (self.model, self._stock))
        return {f"pipeline, {tokens} tokens": self._race(*(partial(run, prompt, **self._options) for run in pipelines))}

    def time_command(self, tokens: int) -> dict[str, Figures]:
        """From start to exit, beside the same command at ratio 1."""
        with TemporaryDirectory() as scratch:
            (path := Path(scratch, "document.txt")).write_text(self._cut_document(tokens), encoding="utf-8")
            command: list[object] = [*LONGREACH, "generate", self.source, f"--instruction={self.instruction}"]
            command += ["--document", path, "--max-new-tokens", self.new_tokens, "--device", self.model.device]
            ours, rival = ([*command, "--no-sample", "--ratio", ratio] for ratio in (self.model.config.group_ratio, 1))
            return {f"command, {tokens} tokens": race_commands(ours, rival, self.rounds)}

    def time_batch(self, tokens: int) -> dict[str, Figures]:
        """A left-padded batch, whose lengths fall evenly from `tokens` to half as many."""
        prompts = [
            self._prompt(tokens - index * tokens // (2 * self.batch_size))[0] for index in range(self.batch_size)
        ]
        ids, mask = (
            pad_sequence(sequences, batch_first=True, padding_side="left")
            for sequences in (prompts, [torch.ones_like(prompt) for prompt in prompts])
        )
        figures, runs = self._race_replies(ids, attention_mask=mask)
        caches = {name: replies[-1].cache_bytes for name, replies in runs.items()}
        return {f"a batch of {self.batch_size}, {tokens} tokens": figures | {"cache_bytes": caches}}

    def time_scaling(self) -> dict[str, Figures]:
        """The first token of a long prompt beside that of a short one, in the same number of positions."""
        short, long = (
            {"input_ids": self._prompt(tokens).to(self.model.device), "group_ratio": tokens / SCALING_POSITIONS}
            for tokens in SCALING_TOKENS
        )
        prompts: dict[str, dict[str, Any]] = {"ours": long, "rival": short}
        runs = {name: partial(timed_generate, self.model, max_new_tokens=1, **prompts[name]) for name in prompts}
        figures = self._race(*runs.values()) | {"positions": {name: run().positions for name, run in runs.items()}}
        grouping = {name: partial(torch.no_grad()(self.model.group), **prompts[name]) for name in prompts}
        figures["grouping_bytes"] = {name: allocated_peak(run, self.model.device) for name, run in grouping.items()}
        return {"{1} tokens beside {0}".format(*SCALING_TOKENS): figures}

    def _race_replies(self, ids: Tensor, **options: Any) -> tuple[Figures, dict[str, list[TimedReply]]]:
        """The race of whole calls, and each call after the warm-up."""
        replies: dict[str, list[TimedReply]] = {"ours": [], "rival": []}

        def reply(name: str, model: PreTrainedModel) -> None:
            int8 = {"decode_int8": True} if self.decode_int8 and model is self.model else {}
            replies[name].append(timed_generate(model, ids, **self._options, **options, **int8))

        figures = self._race(partial(reply, "ours", self.model), partial(reply, "rival", self._stock))
        return figures, {name: calls[-self.rounds :] for name, calls in replies.items()}

    @cached_property
    def _stock(self) -> PreTrainedModel:
        stock = stock_twin(self.model)
        return stock if self.stock_dtype is None else copy.deepcopy(stock).to(getattr(torch, self.stock_dtype))

    @property
    def _options(self) -> dict[str, Any]:
        return {"do_sample": False, "min_new_tokens": self.new_tokens, "max_new_tokens": self.new_tokens}

    def _race(self, ours: Run, rival: Run) -> Figures:
        return race(ours, rival, self.rounds, self.model.device, warm_up=self.warm_up)

    def _prompt(self, tokens: int, request: str = "") -> Tensor:
        return chat_prompt(self.tokenizer, request or self.instruction, self._cut_document(tokens)).input_ids

    def _cut_document(self, tokens: int) -> str:
        return cut_document(self.tokenizer, self.document, self.instruction, tokens)


@cache
def cut_document(tokenizer: PreTrainedTokenizerBase, document: str, instruction: str, tokens: int) -> str:
    """Its start, so that the prompt has about `tokens` tokens."""
    room = tokens - chat_prompt(tokenizer, instruction, ".").input_ids.shape[1]
    if room < 1:
        raise InputError(f"a prompt of {tokens} tokens has no room for the document")
    spans = tokenizer(document, add_special_tokens=False, return_offsets_mapping=True, verbose=False).offset_mapping
    if room > len(spans):
        raise InputError(f"{tokens} tokens were asked for, but the document gives only {len(spans)}")
    return document[: spans[room - 1][1]]
