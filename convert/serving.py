"""Splits a grouped model for an engine that takes prompt embeddings, such as vLLM: a stock backbone, and a grouper."""

from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel, logging

from longreach.common.compat import get_attention_implementation
from longreach.common.errors import InputError
from longreach.convert.grouped import SPELLINGS, complete_token_table
from longreach.data.chat import Conversation, chat_prompt, conversation_prompts
from longreach.data.messages import Message, clean_messages
from longreach.grouping.configuration import GroupingConfig
from longreach.store.families import BACKBONES, GROUPED
from longreach.store.loading import load_tokenizer, load_weights, read_config


def stock_twin(model: PreTrainedModel) -> PreTrainedModel:
    """transformers' own model for this backbone, sharing the grouped model's tensors."""
    ours = {
        *GroupingConfig.__annotations__,
        "format_version",
        "use_gpu_kernels",
        "provenance",
        "auto_map",
        "architectures",
        "model_type",
    }
    fields = {name: value for name, value in model.config.to_dict().items() if name not in ours}
    stock_type = next(name for name, backbone in BACKBONES.items() if isinstance(model, backbone))
    with torch.device("meta"):
        stock = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(stock_type, **fields),
            attn_implementation=get_attention_implementation(model.config),
        )
    stock.lm_head, stock.generation_config = model.lm_head, model.generation_config
    for name, module in model.model.named_children():
        if name != "grouper":
            setattr(stock.model, name, module)
    return stock.eval()


class PromptGrouper:
    """Loads only the embeddings, the grouper and the first layer of a converted or exported model, on the CPU."""

    def __init__(self, source: str) -> None:
        fields = read_config(source)
        if (model_class := GROUPED.classes.get(fields.pop("model_type", None))) is None:
            raise InputError(f"{source} is not a grouped model's folder: convert or export it first")
        config, verbosity = model_class.config_class(**fields), logging.get_verbosity()
        if config.merging_policy == "words":
            raise InputError(f"{source} reads its groups with a LoRA, which another engine would not apply")
        config.num_hidden_layers, config.group_merging = 1, None  # so `learned` selects
        logging.set_verbosity_error()  # or it would list the other layers' tensors as a fault
        try:
            self.front = load_weights(
                model_class.base_model_class, source, config, torch.float32, (SPELLINGS,), is_a_part=True
            ).requires_grad_(False)
        finally:
            logging.set_verbosity(verbosity)
        self.front.grouper.policies.relevance.quotes_focus = True
        self.tokenizer = load_tokenizer(source)
        complete_token_table(self.front, lambda: self.tokenizer)

    def __call__(self, prompt: str | list[Message], document: str = "", **settings: Any) -> Tensor:
        """[positions, width], for an instruction and its document, or for a conversation. `settings` as in `group`."""
        if isinstance(prompt, str):
            ids, request_mask = chat_prompt(self.tokenizer, prompt, document)
        elif document:
            raise InputError("a conversation holds its own document")
        else:
            ids, request_mask = conversation_prompts(self.tokenizer, [Conversation(clean_messages(prompt))])[0]
        return self.front.group(ids, request_mask=request_mask, **settings).inputs_embeds[0]
