"""The config fields that every grouped model adds to its backbone's."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

from ..common.choices import NAMED_RATIOS, POLICY_NAMES
from ..common.configuration import RemoteCodeConfig
from ..common.errors import InputError


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


@dataclass(frozen=True)
class GroupSettings:
    """The config fields that a single call may override."""

    group_ratio: float | int | str
    group_policy: str
    group_threshold: float
    group_focus: bool = True

    def __post_init__(self) -> None:
        if self.group_ratio not in NAMED_RATIOS and not (_is_number(self.group_ratio) and float(self.group_ratio) >= 1):
            raise InputError(f'group_ratio must be "auto", "fit" or a number of at least 1, not {self.group_ratio!r}')
        if self.group_policy not in POLICY_NAMES:
            raise InputError(f"group_policy must be one of {', '.join(POLICY_NAMES)}, not {self.group_policy!r}")
        if not (_is_number(self.group_threshold) and 0 <= self.group_threshold <= 1):
            raise InputError(f"group_threshold must be a number from 0 to 1, not {self.group_threshold!r}")
        if not isinstance(self.group_focus, bool):
            raise InputError(f"group_focus must be True or False, not {self.group_focus!r}")

    @property
    def uses_sparse_prefill(self) -> bool:
        """Whether a prompt within the context length keeps every token, and attends sparsely."""
        return self.group_ratio in NAMED_RATIOS and self.group_policy != "words"

    def reject_grouping(self, caller: str, alternative: str) -> None:
        """Raise if these settings group tokens, which `caller` would silently not do."""
        if self.group_ratio != 1 and not self.uses_sparse_prefill:
            raise InputError(
                f"{caller} cannot apply group_ratio={self.group_ratio!r} with group_policy={self.group_policy!r}: "
                f"set group_ratio=1 in the model's config, {alternative}"
            )


class GroupingConfig(RemoteCodeConfig):
    """Goes before the backbone's config among the bases of a grouped config.

    Args:
        group_ratio: "auto", which drops nothing; "fit", which selects only what exceeds the backbone's window;
            or r >= 1: a prompt of N tokens takes at most ceil(N / r) positions.
        group_policy: "relevance", "learned" or "words".
        group_threshold: the attention to the previous token at which `words` joins two words.
        group_focus: whether the passages that match the query get an attention bias or, in merged text, are quoted.
        group_min_tokens: shorter prompts are read as the stock model reads them.
        group_anchor_ids: the tokens of " ...", near which a folded group starts.
        group_base_model: the model that this one was trained from, if it was.
        group_encoder: the sizes of the sentence encoder, if the model has one.
        group_weights_for: the policies whose own weights the model holds; by default, `group_policy` alone.
        group_merging: if it was trained to read merged prompts: for which `policy`, after how many layers (`depth`)
            tokens merge, and the `rank` of the LoRA on the other layers.
        turn_markers: for each role, the id sequences that open one of its turns.
        token_table_size: rows of the token table. It stays put when the embeddings are resized.
    """

    file_stem = "grouped"
    has_llamas_attention = True  # which `words` needs
    supports_fused_layers = False  # whether the decoder layer and the head are Llama's, as in `fused_layers.py`

    group_ratio: float | int | str = "auto"
    group_policy: str = "relevance"
    group_threshold: float = 0.1
    group_focus: bool = True
    group_min_tokens: int = 512
    group_anchor_ids: list[int] | None = None
    group_base_model: str | None = None
    group_encoder: dict[str, Any] | None = None
    group_weights_for: list[str] | None = None
    group_merging: dict[str, Any] | None = None
    turn_markers: dict[str, list[list[int]]] | None = None
    token_table_size: int | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        self.group_settings()
        if self.token_table_size is None:
            self.token_table_size = self.vocab_size
        if self.group_weights_for is None:
            self.group_weights_for = ["relevance", "words"] if self.format_version == 1 else [self.group_policy]

    @property
    def merging_policy(self) -> str | None:
        return self.group_merging["policy"] if self.group_merging else None

    @property
    def context_window(self) -> int:
        """The backbone's most positions. Scaled RoPE, such as YaRN, reaches past `max_position_embeddings`."""
        rope = self.rope_parameters.get("full_attention", self.rope_parameters)
        if rope.get("rope_type") not in ("yarn", "linear", "dynamic"):
            return self.max_position_embeddings
        trained = rope.get("original_max_position_embeddings") or self.max_position_embeddings
        return max(int(trained * (rope.get("factor") or 1)), self.max_position_embeddings)

    def has_same_rope_scaling(self, length: int, other_length: int) -> bool:
        """Return whether sequences of these lengths give a common prefix the same keys. LongRoPE's may not."""
        if self.rope_parameters.get("rope_type") != "longrope":
            return True
        switch = self.rope_parameters["original_max_position_embeddings"]
        return (length > switch) == (other_length > switch)

    def get_sliding_windows(self) -> list[int | None]:
        """Return each layer's sliding window, or None for full attention."""
        window = getattr(self, "sliding_window", None)
        layer_types = getattr(self, "layer_types", None) or ["sliding_attention"] * self.num_hidden_layers
        return [window if name == "sliding_attention" else None for name in layer_types[: self.num_hidden_layers]]

    def get_rope_arguments(self) -> list[tuple[str, ...]]:
        """Return the further arguments of `rotary_emb` for each layer. Gemma has a RoPE per layer type."""
        has_rope_per_type = "full_attention" in self.rope_parameters
        return [(self.layer_types[index],) if has_rope_per_type else () for index in range(self.num_hidden_layers)]

    @property
    def has_static_rope(self) -> bool:
        """Whether a position's rotation is independent of the sequence length."""
        return self.rope_parameters.get("rope_type") in ("default", "linear", "yarn", "llama3")

    def group_settings(self, **overrides: Any) -> GroupSettings:
        """The saved settings, with each override that is not None in its place."""
        saved = {name: getattr(self, name) for name in GroupSettings.__annotations__}
        settings = GroupSettings(**saved | {name: value for name, value in overrides.items() if value is not None})
        if settings.group_policy == "words" and not self.has_llamas_attention:
            raise InputError(f"the policy words needs attention with Llama's layout, which {self.model_type} lacks")
        return settings
