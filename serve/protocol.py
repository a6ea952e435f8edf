"""OpenAI's request schemas, their conversion to jobs, and the formats of responses, stream chunks and errors."""

import hashlib
import json
import re
import time
import uuid
from dataclasses import replace
from difflib import get_close_matches
from typing import Annotated, Any, Literal, NamedTuple

import torch
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ConfigDict, Field, StrictInt

from longreach.common.errors import InputError
from longreach.data.chat import (
    ChatPrompt,
    Conversation,
    TemplateFeatures,
    conversation_prompts,
    detect_template_features,
    encode_response_prefix,
    least_tokens,
    plain_prompt,
)
from longreach.data.messages import THINK_START, Message, Tool, as_text, clean_messages, clean_tools
from longreach.grouping.configuration import GroupSettings
from longreach.serve.engine import Engine, GenerationResult, Job
from longreach.serve.output_parser import ChatFormat
from longreach.serve.tool_calls import format_tool_call_prefix

MAX_CHOICES, MAX_STOPS, MAX_STOP_CHARACTERS = 16, 16, 256
MIN_TEMPERATURE = 1e-3  # below it decoding is greedy, because dividing by it could overflow
ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}

# Fields of OpenAI's API, other servers and proxies that cannot change a completion.
METADATA_FIELD = re.compile(
    r"(\w+_)?metadata|x[-_].+|litellm_\w+|(request|session|conversation|chat|thread|trace|user|client)_id|id|tags"
    r"|store|service_tier|prediction|prompt_cache_(key|options|retention)|cache_prompt|keep_alive|priority|usage"
)
# Unsupported fields, with the value that requests the default behavior. Some clients always send them.
NEUTRAL_VALUES = {
    "best_of": 1,
    "echo": False,
    "function_call": "none",
    "functions": [],
    "ignore_eos": False,
    "length_penalty": 1,
    "min_tokens": 0,
    "modalities": ["text"],
    "response_format": {"type": "text"},
    "skip_special_tokens": True,
    "stop_token_ids": [],
    "suffix": "",
    "top_logprobs": 0,
    "use_beam_search": False,
    "verbosity": "medium",
}
ALTERNATIVES = {
    "function_call": "use tool_choice",
    "functions": "use tools",
    "response_format": "ask for JSON in the prompt, or use a tool",
}

Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]
Count = Annotated[int, Field(ge=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Probability = Annotated[float, Field(ge=0, le=1)]


class FieldError(InputError):
    """An invalid request field, which the response names as `param`."""

    def __init__(self, param: str, message: str) -> None:
        super().__init__(f"{param} {message}")
        self.param = param


class GenerationRequest(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, extra="allow")  # `_validate_fields` checks the extra fields

    model: str | None = None
    max_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Probability | None = None
    top_k: Annotated[int, Field(ge=0)] | None = None
    min_p: Probability | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = None
    logprobs: bool | int | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=MAX_STOPS)] | None = None
    stream: bool | None = None
    stream_options: dict[str, bool | None] | None = None
    user: Any = None
    safety_identifier: Any = None
    cache_salt: Any = None
    group_ratio: Any = None
    group_policy: Any = None
    group_threshold: Any = None
    group_focus: Any = None

    def build_jobs(self, engine: Engine, api_key: str) -> list[Job]:
        """Return one job per choice. `api_key` is the bearer token that the client sent."""
        self._validate_fields(engine.model.config.vocab_size)
        grouping = self._get_values(*GroupSettings.__annotations__)
        client = json.dumps([api_key, self.user, self.safety_identifier, self.cache_salt], sort_keys=True)
        shared_fields: dict[str, Any] = {
            "sampling": self._build_sampling(),
            "grouping": grouping,
            "penalties": (self.presence_penalty or 0, self.frequency_penalty or 0),
            "stop_strings": [self.stop] if isinstance(self.stop, str) else self.stop or [],
            "cache_partition": hashlib.sha256(client.encode()).hexdigest(),
        }
        seeds = [None if self.seed is None else self.seed + index for index in range(self.n or 1)]
        jobs = []
        for job in self._build_prompt_jobs(engine, grouping):
            engine.check(job.prompt.input_ids.shape[1], grouping)
            jobs += [replace(job, seed=seed, **shared_fields) for seed in seeds]
        return jobs

    def _build_prompt_jobs(self, engine: Engine, grouping: dict[str, Any]) -> list[Job]:
        """Return one job per prompt, without the fields that both endpoints share."""
        raise NotImplementedError

    def _validate_fields(self, vocab_size: int) -> None:
        for name, value in (self.model_extra or {}).items():
            if value is None or value == NEUTRAL_VALUES.get(name) or METADATA_FIELD.fullmatch(name):
                continue
            advice = ALTERNATIVES.get(name)
            if not advice and (similar_names := get_close_matches(name[:64], type(self).model_fields, 1, 0.8)):
                advice = f"did you mean {similar_names[0]}?"
            raise FieldError(name, "is not supported" + (f": {advice}" if advice else ""))
        if self.logprobs is not None and self.logprobs is not False:  # 0 requests those of the sampled tokens
            raise FieldError("logprobs", "is not supported")
        if any(not 0 <= token_id < vocab_size for token_id in self.logit_bias or {}):
            raise FieldError("logit_bias", "has a token ID that is not in the vocabulary")

    def _get_values(self, *names: str) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def _build_sampling(self) -> dict[str, Any]:
        """Return arguments for `generate`. The model's generation config supplies the omitted ones."""
        options = self._get_values("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
        if self.temperature is not None:
            options["do_sample"] = self.temperature >= MIN_TEMPERATURE
        elif self.top_k or self.min_p or self.top_p not in (None, 1):  # no effect under a greedy generation config
            options["do_sample"] = True
        if self.logit_bias:
            options["sequence_bias"] = {(token_id,): float(bias) for token_id, bias in self.logit_bias.items()}
        return options


class ChatRequest(GenerationRequest):
    messages: list[dict[str, Any]]
    max_completion_tokens: Count | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    chat_template_kwargs: dict[Literal["enable_thinking"], bool] | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None

    def _build_prompt_jobs(self, engine: Engine, grouping: dict[str, Any]) -> list[Job]:
        tokenizer, messages = engine.tokenizer, clean_messages(self.messages)
        tools = [] if self.tool_choice == "none" else clean_tools(self.tools)
        text = "".join(message["content"] for message in messages)
        engine.check(least_tokens(tokenizer, text), grouping, is_estimate=True)

        template = detect_template_features(tokenizer, tools)
        think, required_names = self._resolve_thinking(template), self._get_required_names(tools)
        continues = self._resolve_continuation(messages[-1], think, bool(required_names))
        is_reasoning = think in template.opens_reasoning and not continues
        prefix, forced_ids = "", []
        if required_names:
            prefix = format_tool_call_prefix(required_names, template.has_xml_calls)
            if is_reasoning or (think and template.has_thinking_switch):  # the call must follow the reasoning
                forced_ids = encode_response_prefix(tokenizer, f"\n\n{prefix}")
                prefix, is_reasoning = "" if is_reasoning else f"{THINK_START}\n", True

        prompt = conversation_prompts(tokenizer, [Conversation(messages, "", tools, think, prefix, continues)])[0]
        # As in OpenAI's API, a named function is called exactly once.
        is_parallel = self.parallel_tool_calls is not False and not isinstance(self.tool_choice, dict)
        chat_format = ChatFormat(tools, is_parallel, THINK_START if is_reasoning else prefix, continues)
        max_tokens = self.max_completion_tokens or self.max_tokens
        return [Job(prompt, max_tokens, chat_format=chat_format, ids_after_reasoning=forced_ids)]

    def _resolve_thinking(self, template: TemplateFeatures) -> bool:
        enable_thinking = (self.chat_template_kwargs or {}).get("enable_thinking")
        if self.reasoning_effort is None:
            return bool(enable_thinking)
        think = self.reasoning_effort != "none"
        if enable_thinking not in (None, think):
            raise FieldError("reasoning_effort", "contradicts chat_template_kwargs.enable_thinking")
        if not template.has_thinking_switch and think != bool(template.opens_reasoning):
            state = "on" if think else "off"
            raise FieldError("reasoning_effort", f"is not supported: this chat template cannot turn thinking {state}")
        return think

    def _resolve_continuation(self, final_message: Message, think: bool, requires_call: bool) -> bool:
        continues = bool(self.continue_final_message)
        if self.add_generation_prompt == continues:
            raise FieldError("add_generation_prompt", "must be the opposite of continue_final_message")
        if continues and (final_message["role"] != "assistant" or "tool_calls" in final_message):
            raise FieldError("continue_final_message", "requires a final assistant message without tool_calls")
        if continues and (think or requires_call):
            raise FieldError("continue_final_message", "cannot be combined with thinking or a required tool call")
        return continues

    def _get_required_names(self, tools: list[Tool]) -> list[str]:
        """Return the functions of which the model must call one, or an empty list if a call is optional."""
        names = [tool["function"]["name"] for tool in tools]
        if isinstance(self.tool_choice, dict):
            function = self.tool_choice.get("function")
            if not isinstance(function, dict) or function.get("name") not in names:
                raise FieldError("tool_choice", "must name a function in tools")
            return [function["name"]]
        if self.tool_choice == "required" and not names:
            raise FieldError("tool_choice", "requires tools")
        return names if self.tool_choice == "required" else []


class CompletionRequest(GenerationRequest):
    prompt: str | list[StrictInt] | Annotated[list[str] | list[list[StrictInt]], Field(max_length=MAX_CHOICES * 2)]
    max_tokens: Count | None = 16  # OpenAI's default

    def _build_prompt_jobs(self, engine: Engine, grouping: dict[str, Any]) -> list[Job]:
        is_single = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        prompts: list[Any] = [self.prompt] if is_single else list(self.prompt)
        return [Job(self._encode_prompt(prompt, engine, grouping), self.max_tokens) for prompt in prompts]

    @staticmethod
    def _encode_prompt(prompt: str | list[int], engine: Engine, grouping: dict[str, Any]) -> ChatPrompt:
        if not (as_text(prompt, "the prompt") if isinstance(prompt, str) else prompt):
            raise FieldError("prompt", "is empty")
        if isinstance(prompt, str):
            engine.check(least_tokens(engine.tokenizer, prompt), grouping, is_estimate=True)
            return plain_prompt(engine.tokenizer, prompt)
        if not 0 <= min(prompt) <= max(prompt) < engine.model.config.vocab_size:
            raise FieldError("prompt", "has a token ID that is not in the vocabulary")
        return ChatPrompt(torch.tensor([prompt]), torch.zeros(1, len(prompt), dtype=torch.bool))


class TextDelta(NamedTuple):
    field: Literal["content", "reasoning_content"]
    text: str


class ResponseBuilder:
    """Accumulates the events of a request's choices, which are generated one after another."""

    def __init__(self, model_name: str, is_chat: bool, choice_count: int, choices_per_prompt: int) -> None:
        self.is_chat, self.choices_per_prompt = is_chat, choices_per_prompt
        self.deltas: list[list[TextDelta]] = [[] for _ in range(choice_count)]
        self.results: list[GenerationResult] = []
        response_id = f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}"
        self.header = {"id": response_id, "created": int(time.time()), "model": model_name}

    def add_event(self, event: TextDelta | GenerationResult) -> dict[str, Any]:
        """Record an event of the current choice, and return it as a stream chunk."""
        choice_index, finish_reason = len(self.results), None
        delta: dict[str, Any] = {} if self.deltas[choice_index] else {"role": "assistant"}
        if isinstance(event, TextDelta):
            self.deltas[choice_index].append(event)
            delta[event.field] = event.text
        else:
            self.results.append(event)
            finish_reason = event.finish_reason
            if event.tool_calls:
                delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(_format_tool_calls(event))]
        body = {"delta": delta} if self.is_chat else {"text": delta.get("content", "")}
        return self._build_chunk([{"index": choice_index, "logprobs": None, "finish_reason": finish_reason} | body])

    def build_usage_chunk(self) -> dict[str, Any]:
        return self._build_chunk([]) | {"usage": self._count_usage()}

    def build_response(self) -> dict[str, Any]:
        choices = []
        for index, (deltas, result) in enumerate(zip(self.deltas, self.results, strict=True)):
            content = "".join(delta.text for delta in deltas if delta.field == "content")
            message: dict[str, Any] = {"role": "assistant", "content": content}
            if reasoning := "".join(delta.text for delta in deltas if delta.field == "reasoning_content"):
                message["reasoning_content"] = reasoning
            if result.tool_calls:
                message |= {"content": content or None, "tool_calls": _format_tool_calls(result)}
            body = {"message": message} if self.is_chat else {"text": content}
            choices.append({"index": index, "logprobs": None, "finish_reason": result.finish_reason} | body)
        object_type = "chat.completion" if self.is_chat else "text_completion"
        return self.header | {"object": object_type, "choices": choices, "usage": self._count_usage()}

    def _build_chunk(self, choices: list[dict[str, Any]]) -> dict[str, Any]:
        object_type = "chat.completion.chunk" if self.is_chat else "text_completion"
        return self.header | {"object": object_type, "choices": choices}

    def _count_usage(self) -> dict[str, Any]:
        first_results = self.results[:: self.choices_per_prompt]  # each prompt counts once
        prompt_tokens = sum(result.prompt_tokens for result in first_results)
        completion_tokens = sum(result.completion_tokens for result in self.results)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {
                "cached_tokens": sum(result.cached_tokens for result in first_results),
                "dropped_tokens": sum(result.dropped_tokens for result in first_results),
            },
        }


def _format_tool_calls(result: GenerationResult) -> list[dict[str, Any]]:
    # Mistral's template accepts only IDs of nine alphanumeric characters.
    return [{"id": uuid.uuid4().hex[:9], "type": "function", "function": call._asdict()} for call in result.tool_calls]


def format_error(status: int, message: str, param: str | None = None, code: str | None = None) -> dict[str, Any]:
    error_type = ERROR_TYPES.get(status, "invalid_request_error")
    printable = message.encode(errors="replace").decode()  # it may quote a lone surrogate from the request
    return {"error": {"message": printable, "type": error_type, "param": param, "code": code}}


def build_error_response(status: int, message: str, param: str | None = None, code: str | None = None) -> JSONResponse:
    return JSONResponse(format_error(status, message, param, code), status)


def format_sse(data: dict[str, Any] | str) -> str:
    return f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n"
