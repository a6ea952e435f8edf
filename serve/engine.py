"""Runs one request at a time through `generate`, on a cache that an earlier request may have filled."""

import math
from dataclasses import dataclass, field
from threading import Event
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import (
    Cache,
    DynamicCache,
    LogitsProcessor,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    StoppingCriteria,
)
from transformers.generation import BaseStreamer

from longreach.common.errors import InputError
from longreach.common.generation import FusedDecodingMixin
from longreach.common.kv_cache import MAX_SPARE_POSITIONS
from longreach.data.chat import ChatPrompt
from longreach.data.messages import CALL_END, CALL_START, THINK_END, THINK_START
from longreach.grouping.prefix_cache import get_cache_metadata
from longreach.serve.caches import CacheStore
from longreach.serve.detokenizer import MAX_CONTEXT_TOKENS, Detokenizer
from longreach.serve.output_parser import ChatFormat, ChatOutputParser, OutputParser, TextCallback
from longreach.serve.sampling import ForceAfterReasoningProcessor, PenaltyProcessor, build_sampling_options
from longreach.serve.tool_calls import ToolCall
from longreach.store.families import GROUPED, family_of
from longreach.train.grouped.batches import end_ids

# Some tokenizers define these as special tokens, which decoding would otherwise skip.
CHAT_TAGS = (THINK_START, THINK_END, CALL_START, CALL_END)


@dataclass(frozen=True)
class Job:
    prompt: ChatPrompt
    max_tokens: int | None = None  # by default, up to the context length
    sampling: dict[str, Any] = field(default_factory=dict)  # arguments of `generate`
    grouping: dict[str, Any] = field(default_factory=dict)
    seed: int | None = None
    penalties: tuple[float, float] = (0.0, 0.0)  # presence and frequency
    stop_strings: list[str] = field(default_factory=list)
    chat_format: ChatFormat | None = None  # without it, the entire completion is content
    ids_after_reasoning: list[int] = field(default_factory=list)  # forced after `</think>`
    cache_partition: str = ""  # only jobs with equal values share cached prefixes


class GenerationResult(NamedTuple):
    finish_reason: str
    tool_calls: list[ToolCall]
    prompt_tokens: int
    cached_tokens: int
    dropped_tokens: int
    completion_tokens: int


class Cancelled(Exception):
    """The caller no longer needs the completion."""


class Engine:
    """Only one thread may use the model."""

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, budget: int, int8: bool) -> None:
        self.model, self.tokenizer, self.caches = model, tokenizer, CacheStore(budget)
        self.is_grouped = family_of(model) is GROUPED
        self.window = model.config.context_window if self.is_grouped else model.config.max_position_embeddings
        self._cancelled = Event()
        if int8 and (model.device.type != "cpu" or not isinstance(model, FusedDecodingMixin)):
            raise InputError("--int8 requires a grouped or Walsh model on the CPU")
        self._decode_options = {"decode_int8": True} if int8 else {}
        model.register_forward_pre_hook(self._stop_if_cancelled)  # runs before each prefill chunk and each token

    def check(self, tokens: int, grouping: dict[str, Any], is_estimate: bool = False) -> None:
        """Refuses bad settings, or a prompt that is too long for them, before it waits its turn."""
        if self.is_grouped:
            self.model.model.grouper.check_length(tokens, self.model.config.group_settings(**grouping), is_estimate)
        elif grouping:
            raise InputError("this model does not group its input")
        elif tokens >= self.window:
            raise InputError(f"the prompt has {tokens:,} tokens or more, but the model's window is {self.window}")

    @torch.inference_mode()
    def reply(
        self,
        job: Job,
        on_content: TextCallback,
        cancelled: Event | None = None,
        on_reasoning: TextCallback = lambda _: None,
    ) -> GenerationResult:
        parser = OutputParser(job.stop_strings, on_content)
        if job.chat_format is not None:
            parser = ChatOutputParser(job.chat_format, job.stop_strings, on_content, on_reasoning)
        self._cancelled = cancelled or Event()
        ids = job.prompt.input_ids.to(self.model.device)
        self.check(ids.shape[1], job.grouping)
        if not self.is_grouped:
            return self._generate(job, ids, DynamicCache(), parser)
        settings = self.model.config.group_settings(**job.grouping)
        cache_key = (
            job.cache_partition,
            "sparse" if settings.uses_sparse_prefill and ids.shape[1] <= self.window else settings,
        )
        cache = self.caches.take(ids[0], cache_key, self._cache_bytes(ids.shape[1], settings.group_ratio))
        try:
            return self._generate(job, ids, cache, parser, request_mask=job.prompt.request_mask, **job.grouping)
        finally:
            self.caches.give_back(ids[0], cache_key, cache, self.model.config.num_hidden_layers)

    def _generate(self, job: Job, ids: Tensor, cache: Cache, parser: OutputParser, **grouping: Any) -> GenerationResult:
        kept_tokens = CHAT_TAGS if job.chat_format else ()
        detokenizer = Detokenizer(self.tokenizer, ids[0, -MAX_CONTEXT_TOKENS:].tolist(), kept_tokens)
        streamer = _TokenStreamer(detokenizer, parser, cache, self.window)
        options, samplers = build_sampling_options(job.sampling, self.model.generation_config, job.seed, ids.device)
        output = self.model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            past_key_values=cache,
            cache_implementation=None,
            use_cache=True,
            num_beams=1,
            max_new_tokens=job.max_tokens or self.window,
            streamer=streamer,
            stopping_criteria=[streamer],
            logits_processor=[*self._build_logits_processors(job), *samplers],
            **options,
            **self._decode_options,
            **grouping,
        )
        is_truncated = not parser.is_stopped and int(output[0, -1]) not in end_ids(self.model)
        parser.finish(is_truncated)
        finish_reason = "tool_calls" if parser.tool_calls else "stop"
        contents = get_cache_metadata(cache)
        plan = contents and contents.layout.grouped
        return GenerationResult(
            finish_reason="length" if is_truncated and not parser.is_stopped else finish_reason,
            tool_calls=parser.tool_calls,
            prompt_tokens=ids.shape[1],
            cached_tokens=min(streamer.cached_positions, ids.shape[1]),
            dropped_tokens=int(plan.folded.sum()) if plan else 0,
            completion_tokens=output.shape[1] - ids.shape[1],
        )

    def _build_logits_processors(self, job: Job) -> list[LogitsProcessor]:
        prompt_length, processors = job.prompt.input_ids.shape[1], list[LogitsProcessor]()
        if any(job.penalties):
            processors.append(PenaltyProcessor(prompt_length, *job.penalties))
        if forced_ids := job.ids_after_reasoning:
            eos_token_ids = end_ids(self.model)
            processors.append(ForceAfterReasoningProcessor(self.tokenizer, prompt_length, forced_ids, eos_token_ids))
        return processors

    def _cache_bytes(self, tokens: int, ratio: float | str) -> int:
        """About what a prompt's cache will take."""
        config, head_width = self.model.config, self.model.model.layers[0].self_attn.head_dim
        positions = min(tokens if isinstance(ratio, str) else math.ceil(tokens / ratio), self.window)
        numbers = 2 * config.num_hidden_layers * config.num_key_value_heads * head_width + config.hidden_size
        return (positions + 2 * MAX_SPARE_POSITIONS) * numbers * self.model.dtype.itemsize

    def _stop_if_cancelled(self, *_: Any) -> None:
        if self._cancelled.is_set():
            raise Cancelled


class _TokenStreamer(BaseStreamer, StoppingCriteria):
    """Feeds generated tokens to the parser, and stops when the parser does or the context is full."""

    def __init__(self, detokenizer: Detokenizer, parser: OutputParser, cache: Cache, context_length: int) -> None:
        self.detokenizer, self.parser, self.cache, self.context_length = detokenizer, parser, cache, context_length
        self.cached_positions = 0
        self._has_prompt = False

    def put(self, ids: Tensor) -> None:
        if not self._has_prompt:  # `generate` passes the prompt first, after it has cropped the cache
            self.cached_positions, self._has_prompt = self.cache.get_seq_length(), True
        elif text := self.detokenizer.decode(int(ids)):
            self.parser.feed(text)

    def end(self) -> None:
        pass

    def __call__(self, input_ids: Tensor, scores: Tensor, **_: Any) -> Tensor:
        is_done = self.parser.is_stopped or self.cache.get_seq_length() >= self.context_length
        return torch.tensor([is_done], device=input_ids.device)
