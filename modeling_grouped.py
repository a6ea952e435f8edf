"""Grouped input for the backbones other than Qwen3. `modeling_grouped_qwen3.py` describes the method."""

import transformers
from transformers import GenerationMixin
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, register_checkpoint_conversion_mapping

from .configuration_grouped import (
    GroupedGemma3Config,
    GroupedGraniteConfig,
    GroupedLlamaConfig,
    GroupedMistralConfig,
    GroupedOlmo2Config,
    GroupedPhi3Config,
    GroupedQwen2Config,
    GroupedQwen3MoeConfig,
    GroupedSmolLM3Config,
)
from .grouping.generation import GroupedCausalLM
from .modeling_grouped_qwen3 import GroupedBaseModel, GroupedQwen3ForCausalLM


class GroupedQwen2Model(GroupedBaseModel, transformers.Qwen2Model):
    config_class = GroupedQwen2Config


class GroupedQwen2ForCausalLM(GroupedCausalLM, transformers.Qwen2ForCausalLM, GenerationMixin):
    base_model_class = GroupedQwen2Model


class GroupedQwen3MoeModel(GroupedBaseModel, transformers.Qwen3MoeModel):
    config_class = GroupedQwen3MoeConfig


class GroupedQwen3MoeForCausalLM(GroupedCausalLM, transformers.Qwen3MoeForCausalLM, GenerationMixin):
    base_model_class = GroupedQwen3MoeModel


class GroupedLlamaModel(GroupedBaseModel, transformers.LlamaModel):
    config_class = GroupedLlamaConfig


class GroupedLlamaForCausalLM(GroupedCausalLM, transformers.LlamaForCausalLM, GenerationMixin):
    base_model_class = GroupedLlamaModel


class GroupedMistralModel(GroupedBaseModel, transformers.MistralModel):
    config_class = GroupedMistralConfig


class GroupedMistralForCausalLM(GroupedCausalLM, transformers.MistralForCausalLM, GenerationMixin):
    base_model_class = GroupedMistralModel


class GroupedGemma3Model(GroupedBaseModel, transformers.Gemma3TextModel):
    config_class = GroupedGemma3Config


class GroupedGemma3ForCausalLM(GroupedCausalLM, transformers.Gemma3ForCausalLM, GenerationMixin):
    base_model_class = GroupedGemma3Model


class GroupedPhi3Model(GroupedBaseModel, transformers.Phi3Model):
    config_class = GroupedPhi3Config


class GroupedPhi3ForCausalLM(GroupedCausalLM, transformers.Phi3ForCausalLM, GenerationMixin):
    base_model_class = GroupedPhi3Model


class GroupedSmolLM3Model(GroupedBaseModel, transformers.SmolLM3Model):
    config_class = GroupedSmolLM3Config


class GroupedSmolLM3ForCausalLM(GroupedCausalLM, transformers.SmolLM3ForCausalLM, GenerationMixin):
    base_model_class = GroupedSmolLM3Model


class GroupedOlmo2Model(GroupedBaseModel, transformers.Olmo2Model):
    config_class = GroupedOlmo2Config


class GroupedOlmo2ForCausalLM(GroupedCausalLM, transformers.Olmo2ForCausalLM, GenerationMixin):
    base_model_class = GroupedOlmo2Model


class GroupedGraniteModel(GroupedBaseModel, transformers.GraniteModel):
    config_class = GroupedGraniteConfig


class GroupedGraniteForCausalLM(GroupedCausalLM, transformers.GraniteForCausalLM, GenerationMixin):
    base_model_class = GroupedGraniteModel


# By the base model's `model_type`.
BACKBONES = {
    "qwen3": GroupedQwen3ForCausalLM,
    "qwen2": GroupedQwen2ForCausalLM,
    "qwen3_moe": GroupedQwen3MoeForCausalLM,
    "llama": GroupedLlamaForCausalLM,
    "mistral": GroupedMistralForCausalLM,
    "gemma3_text": GroupedGemma3ForCausalLM,
    "phi3": GroupedPhi3ForCausalLM,
    "smollm3": GroupedSmolLM3ForCausalLM,
    "olmo2": GroupedOlmo2ForCausalLM,
    "granite": GroupedGraniteForCausalLM,
}

# A checkpoint has a tensor for each expert, which transformers stacks only for the model types that it knows.
register_checkpoint_conversion_mapping(
    GroupedQwen3MoeConfig.model_type, get_checkpoint_conversion_mapping("qwen3_moe"), overwrite=True
)
