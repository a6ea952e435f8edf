"""The config of the Large Concept Model. Its default sizes are those of styalai/LCM-torch."""

from typing import Any

from .common.choices import CODEC_NAMES, PREDICTOR_NAMES, SPLITTER_NAMES
from .common.configuration import RemoteCodeConfig
from .common.errors import InputError

CHOICES = {"splitter": SPLITTER_NAMES, "codec_type": CODEC_NAMES, "predictor_type": (*PREDICTOR_NAMES, None)}


class LCMConfig(RemoteCodeConfig):
    """Sizes without a prefix are the predictor's.

    Args:
        concept_size: the width of a sentence's vector.
        predictor_type: None for a model that is only a codec.
        max_position_embeddings: the most sentences in a text, with those that are generated.
        max_sentence_characters: longer sentences are split further.
        codec_slots: the most tokens in a sentence of the small codec, with the one that ends it.
        codec_slot_size: the width that each of them takes in the vector. The rest holds the meaning.
        language: a FLORES-200 code, for SONAR.
        guidance_scale: for diffusion: how far a prediction moves away from the one without context.
    """

    model_type = "lcm"
    auto_models = {"AutoModel": "Model"}

    concept_size: int = 1024
    hidden_size: int = 512
    num_hidden_layers: int = 3
    num_attention_heads: int = 8
    max_position_embeddings: int = 2048
    dropout: float = 0.1
    predictor_type: str | None = "token-loss"
    guidance_scale: float = 3.0
    sampling_steps: int = 40
    num_codebooks: int = 8
    codebook_size: int = 128

    splitter: str = "rules"
    max_sentence_characters: int = 200

    codec_type: str = "small"
    vocab_size: int = 4096
    codec_hidden_size: int = 192
    codec_layers: int = 2
    codec_heads: int = 4
    codec_slots: int = 40
    codec_slot_size: int = 20
    sonar_encoder: str = "cointegrated/SONAR_200_text_encoder"
    sonar_decoder: str = "raxtemur/SONAR_200_text_decoder"
    language: str = "eng_Latn"

    def __post_init__(self, **kwargs: Any) -> None:
        self.check_sizes(name for name, kind in LCMConfig.__annotations__.items() if kind is int)
        self.check_heads("hidden_size", "num_attention_heads")
        self.check_heads("codec_hidden_size", "codec_heads")
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices:
                raise InputError(f"{name} must be one of {', '.join(map(str, choices))}, not {getattr(self, name)!r}")
        super().__post_init__(**kwargs)
