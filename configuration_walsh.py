"""The config of the Hadamard-Walsh model. Its defaults are the 1.7B."""

from typing import Any

from .common.configuration import FORMAT_VERSION, RemoteCodeConfig
from .common.errors import InputError

# What is taken from each binary digit before it weighs its row.
BIT_OFFSETS = {"binary": 0.0, "centered": 0.5}


class WalshConfig(RemoteCodeConfig):
    """Sizes have transformers' usual names.

    Args:
        training_length: the window that the model was trained on, if known.
        position_bits: "binary" weighs each row by 0 or 1, and "centered" by -0.5 or 0.5.
        position_gain: multiplies the position code.
        position_rows: the Hadamard row of each binary digit, lowest first. 0, 1, 2, ... by default.
        embedding_scale: multiplies token embeddings. The square root of the width by default.
        residual_scale: DeepNet's alpha, which multiplies each residual. (2 * layers) ** (1 / 4) by default.
        distance_channels: whether attention overwrites the first channels of its queries and keys with values that
            score the distance between two positions. Not part of the original architecture.
        guards_position_code: marks a model of format 2, whose `q_proj` and `k_proj` weights compute those channels.
            It implies `distance_channels`.
    """

    model_type = "walsh"
    keys_to_ignore_at_inference = ["cache", "past_key_values"]

    vocab_size: int = 32000
    hidden_size: int = 2048
    intermediate_size: int = 8192
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    hidden_act: str = "gelu"
    layer_norm_eps: float = 1e-5
    max_position_embeddings: int = 16384
    training_length: int | None = None
    position_bits: str = "binary"
    position_gain: float = 0.3333
    position_rows: list[int] | None = None
    embedding_scale: float | None = None
    residual_scale: float | None = None
    distance_channels: bool = False
    guards_position_code: bool = False
    attention_dropout: float = 0.0
    hidden_dropout: float = 0.0
    use_cache: bool = True
    tie_word_embeddings: bool = False
    pad_token_id: int | None = None
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        self.check_sizes(name for name, kind in WalshConfig.__annotations__.items() if kind is int)
        self.check_heads("hidden_size", "num_attention_heads")
        super().__post_init__(**kwargs)
        self.checked_position_rows()
        if self.distance_channels or self.guards_position_code:
            self.enable_distance_channels()

    def enable_distance_channels(self) -> None:
        if self.hidden_size // self.num_attention_heads < self.num_distance_channels:
            raise InputError(
                f"distance_channels=True needs hidden_size / num_attention_heads >= {self.num_distance_channels} at "
                f"max_position_embeddings={self.max_position_embeddings}, "
                f"got {self.hidden_size // self.num_attention_heads}"
            )
        # A release that reads only format 2 would ignore the field, so it must reject the saved model.
        self.distance_channels, self.format_version = True, FORMAT_VERSION

    @property
    def num_position_bits(self) -> int:
        return (self.max_position_embeddings - 1).bit_length()

    @property
    def num_distance_channels(self) -> int:
        """Per head: one for each position bit, and a constant."""
        return self.num_position_bits + 1

    @property
    def embedding_multiplier(self) -> float:
        return self.hidden_size**0.5 if self.embedding_scale is None else self.embedding_scale

    @property
    def residual_multiplier(self) -> float:
        return (2 * self.num_hidden_layers) ** 0.25 if self.residual_scale is None else self.residual_scale

    def checked_position_rows(self) -> list[int]:
        """The rows in use. They are derived on each call, since `from_pretrained` may change a field after loading."""
        digits = self.num_position_bits
        rows = list(range(digits)) if self.position_rows is None else self.position_rows
        if self.position_bits not in BIT_OFFSETS:
            raise InputError(f"position_bits must be {' or '.join(BIT_OFFSETS)}, not {self.position_bits!r}")
        if len(rows) != digits or len(set(rows)) != digits or min(rows, default=0) < 0:
            raise InputError(f"position_rows must be {digits} different rows, one for each binary digit, not {rows}")
        # Cut to a smaller width, two rows may coincide, and with them two positions.
        if max(rows, default=0) >= self.hidden_size:
            raise InputError(f"hidden_size {self.hidden_size} is too small for Hadamard row {max(rows)}")
        return rows
