"""The configs of the backbones other than Qwen3, with the grouping fields."""

import transformers

from .grouping.configuration import GroupingConfig


class GroupedQwen2Config(GroupingConfig, transformers.Qwen2Config):
    model_type = "grouped_qwen2"
    supports_fused_layers = True


class GroupedQwen3MoeConfig(GroupingConfig, transformers.Qwen3MoeConfig):
    model_type = "grouped_qwen3_moe"


class GroupedLlamaConfig(GroupingConfig, transformers.LlamaConfig):
    model_type = "grouped_llama"
    supports_fused_layers = True


class GroupedMistralConfig(GroupingConfig, transformers.MistralConfig):
    model_type = "grouped_mistral"
    supports_fused_layers = True


class GroupedGemma3Config(GroupingConfig, transformers.Gemma3TextConfig):
    model_type = "grouped_gemma3_text"
    has_llamas_attention = False


class GroupedPhi3Config(GroupingConfig, transformers.Phi3Config):
    model_type = "grouped_phi3"
    has_llamas_attention = False


class GroupedSmolLM3Config(GroupingConfig, transformers.SmolLM3Config):
    model_type = "grouped_smollm3"
    supports_fused_layers = True


class GroupedOlmo2Config(GroupingConfig, transformers.Olmo2Config):
    model_type = "grouped_olmo2"
    has_llamas_attention = False


class GroupedGraniteConfig(GroupingConfig, transformers.GraniteConfig):
    model_type = "grouped_granite"
