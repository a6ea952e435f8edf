"""A Large Concept Model (arXiv 2412.08821), which predicts the next sentence's vector in place of the next token.

    text -> splitter -> sentences -> codec -> normaliser -> predictor -> the next vector -> codec -> a sentence

N sentences, B rows, T concepts, D concept width.
"""

import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel, initialization

from .common.cpu_kernels import with_cpu_kernels
from .common.errors import InputError
from .common.sentences import lower_words, three_word_runs
from .configuration_lcm import LCMConfig
from .lcm.codecs import SmallCodec, SonarCodec
from .lcm.layers import ZeroStartLinear
from .lcm.predictors import (
    BasePredictor,
    Context,
    OneTowerPredictor,
    Predictor,
    QuantisedPredictor,
    Targets,
    TokenLossPredictor,
    TwoTowerPredictor,
)
from .lcm.splitters import SPLITTERS, split_to_fit

CODECS = {"small": SmallCodec, "sonar": SonarCodec}
PREDICTORS: dict[str, Callable[[LCMConfig], Predictor]] = {
    "base": BasePredictor,
    "token-loss": TokenLossPredictor,
    "one-tower": OneTowerPredictor,
    "two-tower": TwoTowerPredictor,
    "quantised": QuantisedPredictor,
}
END_OF_TEXT = "End of text."
# Greedy decoding runs in circles, so a sentence that says nothing new is taken out of the prediction, for another try.
REPEAT_PENALTY, ATTEMPTS = 0.12, 8
REPEAT_COSINE, REPEAT_OVERLAP = 0.9, 0.7
EMBEDDING_STD = 0.05
HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


@dataclass
class ConceptCache:
    """Give an empty one to `forward`, and then only the new concepts with each call."""

    context: Context | None = None


class Said:
    """The text so far, against which a new sentence is checked."""

    def __init__(self, sentences: list[str], concepts: Tensor) -> None:
        self.concepts, self.bags, self.phrases = concepts[:0], list[Counter[str]](), set[tuple[str, ...]]()
        self.add(sentences, concepts)

    def add(self, sentences: list[str], concepts: Tensor) -> None:
        self.concepts = torch.cat([self.concepts, concepts])
        for words in map(lower_words, sentences):
            self.bags.append(Counter(words))
            self.phrases |= three_word_runs(words)

    def holds(self, pieces: list[str], concepts: Tensor) -> bool:
        """Whether it has most of a new sentence's phrases, or one with nearly its words or its vector."""
        words = lower_words(" ".join(pieces))
        bag, phrases = Counter(words), three_word_runs(words)
        overlaps = (2 * (bag & other).total() / max(len(words) + other.total(), 1) for other in self.bags)
        return (
            2 * len(phrases & self.phrases) > len(phrases)
            or any(overlap >= REPEAT_OVERLAP for overlap in overlaps)
            or bool(nn.functional.cosine_similarity(concepts[:1], self.concepts).max() > REPEAT_COSINE)
        )


class Normaliser(nn.Module):
    median: Tensor
    spread: Tensor  # the interquartile range

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("median", torch.zeros(width))
        self.register_buffer("spread", torch.ones(width))

    def fit(self, concepts: Tensor) -> None:
        low, median, high = concepts.float().quantile(torch.tensor([0.25, 0.5, 0.75], device=concepts.device), dim=0)
        self.median.copy_(median)
        self.spread.copy_(torch.where(high > low, high - low, 1))

    def forward(self, concepts: Tensor) -> Tensor:
        return (concepts - self.median) / self.spread

    def undo(self, normalised: Tensor) -> Tensor:
        return normalised * self.spread + self.median


class LCMModel(PreTrainedModel, GenerationMixin):
    """Without that second base, the loader would make a copy of the class to add it, and a copy cannot be pickled."""

    config_class = LCMConfig
    main_input_name = "embeddings"

    def __init__(self, config: LCMConfig) -> None:
        super().__init__(config)
        self.codec = CODECS[config.codec_type](config)
        self.normaliser = Normaliser(config.concept_size)
        self.predictor = PREDICTORS[config.predictor_type](config) if config.predictor_type else None
        self.post_init()

    @property
    def device(self) -> torch.device:
        """The stock property asks a parameter, and a model that is only SONAR's codec has none."""
        return self.normaliser.median.device

    @property
    def dtype(self) -> torch.dtype:
        return self.normaliser.median.dtype

    def split_into_concepts(self, text: str) -> list[str]:
        if not isinstance(text, str):
            raise InputError(f"text must be a string, not {type(text).__name__}")
        return split_to_fit(SPLITTERS[self.config.splitter](text), self._fit_one_concept)

    def split_to_fit(self, sentence: str) -> list[str]:
        """The sentence, or its pieces if it is too long for one concept."""
        return split_to_fit([sentence], self._fit_one_concept)

    @torch.no_grad()
    def encode(self, sentences: list[str]) -> Tensor:
        """[N, D]"""
        if isinstance(sentences, str):
            raise InputError("encode takes a list of sentences: see split_into_concepts")
        ids = self.codec.tokenize(list(sentences)) if len(sentences) else []
        order = sorted(range(len(ids)), key=lambda row: len(ids[row]))
        if order and len(ids[order[-1]]) > self.codec.max_tokens:
            raise InputError(
                f"sentence {order[-1]} has {len(ids[order[-1]])} tokens, but the codec takes {self.codec.max_tokens}: "
                "pass it through split_into_concepts"
            )
        concepts = self.normaliser.median.new_empty(len(ids), self.config.concept_size)
        for rows in (
            order[start : start + self.codec.batch_size] for start in range(0, len(ids), self.codec.batch_size)
        ):
            concepts[rows] = self.codec.encode([ids[row] for row in rows]).to(concepts)
        return concepts

    @torch.inference_mode()
    @with_cpu_kernels
    def decode(self, embeddings: Tensor, temperature: float = 0.0) -> list[str]:
        """[N, D] -> N sentences. Greedy, unless there is a temperature."""
        if temperature < 0:
            raise InputError(f"temperature must be 0 or more, not {temperature}")
        if not (concepts := self._checked(embeddings, "N")).isfinite().all():
            raise InputError("embeddings must be finite")
        batches = concepts.split(self.codec.batch_size) if len(concepts) else ()
        return [sentence for batch in batches for sentence in self.codec.decode(batch, temperature)]

    @with_cpu_kernels
    def forward(
        self,
        embeddings: Tensor,
        attention_mask: Tensor | None = None,
        cache: ConceptCache | None = None,
        do_sample: bool = False,
        last_only: bool = False,
    ) -> Tensor:
        """[B, T, D] -> the concept that follows each, or only the last. The mask [B, T] is 0 for padding."""
        context = self._read(embeddings, attention_mask, cache.context if cache else None)
        if cache is not None:
            cache.context = context
        if last_only:
            context = context._replace(bias=context.bias[:, :, -1:])
        return self.normaliser.undo(self._predictor().predict(context, do_sample))

    @with_cpu_kernels
    def loss(self, embeddings: Tensor, attention_mask: Tensor, sentences: list[list[str]] | None = None) -> Tensor:
        """Of predicting each concept from those before it. The token loss needs each row's sentences too."""
        predictor, is_real = self._predictor(), attention_mask.bool()
        context, is_scored = self._read(embeddings[:, :-1], is_real[:, :-1]), is_real[:, :-1] & is_real[:, 1:]

        def token_loss(vectors: Tensor) -> Tensor:
            if sentences is None:
                raise InputError("the token loss needs the sentences")
            return self.codec.token_loss(vectors, self.codec.tokenize([text for row in sentences for text in row[1:]]))

        targets = Targets(self.normaliser(embeddings[:, 1:]), is_scored, self.normaliser.undo, token_loss)
        return predictor.loss(context, targets)

    @torch.inference_mode()
    def generate(self, text: str, num_generated_concepts: int = 16, temperature: float = 0.0, stop: bool = True) -> str:
        """The text as it is, and then up to that many sentences.

        It stops when it predicts the end of the text, or repeats itself. With a temperature it samples.
        """
        if not isinstance(num_generated_concepts, int) or num_generated_concepts < 0:
            raise InputError(f"num_generated_concepts must be 0 or more, not {num_generated_concepts!r}")
        if not (given := self.split_into_concepts(text)):
            raise InputError("the text is empty: give at least a word to continue from")
        self._check_length(len(given) + num_generated_concepts)
        new = self.encode([END_OF_TEXT, *given])
        end, new = Said([END_OF_TEXT], new[:1]), new[1:]
        cache, said, written = ConceptCache(), Said(given, new), list[str]()
        for _ in range(num_generated_concepts):
            predicted = self(new[None], cache=cache, do_sample=temperature > 0, last_only=True)[0]
            # A text that was given to be continued gets a sentence at least.
            may_end = stop and bool(written)
            pieces, new, is_repeat = self._write(predicted, [said] if may_end else [said, end], temperature)
            if not pieces or (stop and is_repeat) or (may_end and end.holds(pieces, new)):
                break
            said.add(pieces, new)
            written += pieces
        return text + " ".join(written) if text[-1].isspace() else " ".join([text, *written])

    @torch.no_grad()
    def fit(self, embeddings: Tensor) -> None:
        """Fits the normaliser, and any codebooks, to a sample [N, D]. Call it once, before training."""
        concepts = self._checked(embeddings, "N")
        self.normaliser.fit(concepts)
        self._predictor().fit(self.normaliser(concepts))

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | os.PathLike, *args: Any, **kwargs: Any) -> Any:
        """Loads the codec's tokenizer too."""
        loaded = super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        options = {name: kwargs[name] for name in HUB_OPTIONS if kwargs.get(name) is not None}
        model.codec.load_tokenizer(pretrained_model_name_or_path, config=model.config, **options)
        return loaded

    def save_pretrained(self, save_directory: str | os.PathLike, is_main_process: bool = True, **kwargs: Any) -> None:
        """Saves the codec's tokenizer too."""
        super().save_pretrained(save_directory, is_main_process, **kwargs)
        if is_main_process:
            self.codec.save_tokenizer(save_directory)

    @classmethod
    def can_generate(cls) -> bool:
        """Not token by token, so it has no generation config."""
        return False

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Linear):
            std = 0.0 if isinstance(module, ZeroStartLinear) else (2 * module.in_features) ** -0.5
            initialization.normal_(module.weight, std=std)
            if module.bias is not None:
                initialization.zeros_(module.bias)
        elif isinstance(module, nn.Embedding):
            initialization.normal_(module.weight, std=EMBEDDING_STD)
        elif isinstance(module, SmallCodec):
            initialization.copy_(module.rotation, torch.linalg.qr(torch.randn(module.rotation.shape)).Q)
        elif isinstance(module, QuantisedPredictor):
            initialization.normal_(module.codebooks)
        elif isinstance(module, Normaliser):
            initialization.zeros_(module.median)
            initialization.ones_(module.spread)

    def _write(self, predicted: Tensor, avoided: list[Said], temperature: float) -> tuple[list[str], Tensor, bool]:
        """A sentence, its own vector, and whether it is still one to avoid.

        That vector goes back in, since a prediction is only a blend of sentences.
        """
        for _ in range(ATTEMPTS):
            concepts = self.encode(pieces := self.split_to_fit(self.decode(predicted, temperature)[0]))
            if not pieces or not any(text.holds(pieces, concepts) for text in avoided):
                return pieces, concepts, False
            predicted = predicted - REPEAT_PENALTY * concepts[:1]
        return pieces, concepts, True

    def _fit_one_concept(self, sentences: list[str]) -> list[bool]:
        short = [sentence for sentence in sentences if len(sentence) <= self.config.max_sentence_characters]
        ids = self.codec.tokenize(short) if short else []
        fitting = {sentence for sentence, row in zip(short, ids, strict=True) if len(row) <= self.codec.max_tokens}
        return [sentence in fitting for sentence in sentences]

    def _predictor(self) -> Predictor:
        if self.predictor is None:
            raise InputError("this model is only a codec: train a predictor for it")
        return self.predictor

    def _read(self, embeddings: Tensor, mask: Tensor | None, earlier: Context | None = None) -> Context:
        concepts = self._checked(embeddings, "B", "T")
        self._check_length(concepts.shape[1] + (earlier.concepts.shape[1] if earlier else 0))
        mask = concepts.new_ones(concepts.shape[:2]) if mask is None else mask
        if mask.shape != concepts.shape[:2] or not concepts.shape[1]:
            raise InputError(f"need a concept or more, and a mask of their shape, not {list(mask.shape)}")
        return self._predictor().read(self.normaliser(concepts), mask.to(concepts.device, torch.bool), earlier)

    def _checked(self, embeddings: Tensor, *axes: str) -> Tensor:
        concepts = torch.as_tensor(embeddings, device=self.normaliser.median.device)
        if concepts.dim() != len(axes) + 1 or concepts.shape[-1] != self.config.concept_size:
            expected = ", ".join([*axes, str(self.config.concept_size)])
            raise InputError(f"embeddings must have the shape [{expected}], not {list(concepts.shape)}")
        return concepts.to(self.normaliser.median)

    def _check_length(self, concepts: int) -> None:
        if concepts > (most := self.config.max_position_embeddings):
            raise InputError(f"that makes {concepts} sentences, but max_position_embeddings is {most}")
