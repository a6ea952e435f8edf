"""Grouped-input Qwen3: Qwen3 with a cheaper prefill for long prompts.

    input_ids -> policy -> plan (tensors) -> Qwen3's decoder layers -> preallocated KV cache -> decoding

`group_ratio` chooses how the document in a prompt is prefilled:

- `"auto"`: sparse attention. Every token keeps its keys and values, and the query attends to all of them.
- A number r: N tokens take at most ceil(N / r) positions. Adjacent tokens are pooled into groups, and each group passes
  through `GroupedInputMLPAdapter`, as in Context Merging (Kolomeitsev, 2025).
- 1: the base model.

The backbone's weights and tensor names are unchanged. All added weights are under `model.grouper`.

G groups, D hidden size.
"""

from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedConfig, Qwen3ForCausalLM, Qwen3Model

from .common.compat import route_attention
from .common.op_selection import mark_original_modules
from .configuration_grouped_qwen3 import GroupedQwen3Config
from .grouping.generation import GroupedCausalLM
from .grouping.grouper import Grouper
from .grouping.model import GroupedModelMixin
from .grouping.projection import Projection


class GroupedInputMLPAdapter(nn.Module):
    """Maps pooled groups [G, D] to backbone inputs. It starts as the identity, so an untrained model works."""

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.expand = Projection(config.hidden_size, 2 * config.hidden_size)
        self.contract = Projection(2 * config.hidden_size, config.hidden_size, zero_init=True)

    def forward(self, groups: Tensor) -> Tensor:
        # The update is scaled by the group's RMS, so one learning rate suits embeddings of any magnitude.
        rms = groups.detach().norm(dim=-1, keepdim=True) * groups.shape[-1] ** -0.5
        return groups + rms * self.contract(nn.functional.silu(self.expand(self.norm(groups))))


class GroupedBaseModel(GroupedModelMixin):
    """Adds the grouper to the backbone that follows it among a class's bases.

    `group(input_ids)` plans a batch of prompts, and `forward(input_ids, prompt_length=...)` plans and runs it.
    """

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config)
        self.grouper = Grouper(config, self.layers, GroupedInputMLPAdapter)
        mark_original_modules(self)
        for layer in self.layers:
            route_attention(layer.self_attn)
        self.post_init()


class GroupedQwen3Model(GroupedBaseModel, Qwen3Model):
    """`Qwen3Model` with a grouper. Without `prompt_length`, `forward` is the base model's."""

    config_class = GroupedQwen3Config


class GroupedQwen3ForCausalLM(GroupedCausalLM, Qwen3ForCausalLM, GenerationMixin):
    """`Qwen3ForCausalLM` whose `generate` plans each prompt, and reuses the longest cached prefix."""

    base_model_class = GroupedQwen3Model
