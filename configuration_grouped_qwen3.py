"""The config of grouped-input Qwen3."""

from transformers import Qwen3Config

from .grouping.configuration import GroupingConfig


class GroupedQwen3Config(GroupingConfig, Qwen3Config):
    """`Qwen3Config` with the fields of `GroupingConfig`, such as `group_ratio` and `group_policy`."""

    model_type = "grouped_qwen3"
    file_stem = "grouped_qwen3"
    supports_fused_layers = True
