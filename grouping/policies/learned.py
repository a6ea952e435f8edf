"""The `learned` policy: the first layers skim every token, neighbours then merge, and the other layers read the groups.

Those first layers run twice. Once they read the whole text, and give the states that are merged. Then they read a token
for each group, which gives them a cache as short as the other layers', so that decoding stays stock code.

N tokens, T tokens of the text, G groups, D width.
"""

import hashlib
import math
from bisect import bisect_left

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from ...common.tensor_ops import get_span_indices, shift_left, shift_right, sum_by_span
from ..configuration import GroupSettings
from ..execution_plan import ExecutionPlanner
from ..focus import MAX_FOCUS_FRACTION, MAX_FOCUS_TOKENS, build_quotes, find_document_end
from ..plan import Plan, Policy
from ..projection import Projection
from ..retrieval.prompt_parser import Prompt
from .relevance import find_dense_start

# With more tokens to a position than this, on average, the text is selected.
MAX_MEAN_GROUP = 6
SLOTS = 6  # a group's last tokens have a map each, and any before them share the earliest one's
# A token's load is the logarithm of its id, less this: vocabularies list frequent tokens first.
EASY_LOAD, DIGIT_LOAD = 4.0, 7.0
ALPHABET_TOKENS = 300  # a vocabulary starts with these, which says nothing of their frequency
LOAD_STEP = 2 ** (1 / 24)
STATES = "\0merged states"  # starts their key among a cache's known vectors


class LearnedPolicy(Policy):
    def __init__(self, config: PreTrainedConfig, backbone_layer: nn.Module, adapter_class: type[nn.Module]) -> None:
        super().__init__()
        self.config, self.is_trained = config, config.merging_policy == "learned"
        if self.is_trained:
            self.slots = Projection(SLOTS * config.hidden_size, config.hidden_size, zero_init=True)
            self.adapter = adapter_class(config)

    def can_plan(self, prompt: Prompt, settings: GroupSettings, budget: int | None) -> bool:
        if not self.is_trained or budget is None or isinstance(settings.group_ratio, str):
            return False
        return len(prompt) <= self.config.context_window and _fewest_positions(prompt, len(prompt)) <= budget

    def plan(self, prompt: Prompt, settings: GroupSettings, budget: int | None, backbone: PreTrainedModel) -> Plan:
        assert budget is not None
        length = find_document_end(prompt)
        # The document leaves positions for a query and its quotes, so that most queries find it grouped identically.
        document_budget = length / float(settings.group_ratio)
        target_count = int(document_budget - min(MAX_FOCUS_TOKENS, MAX_FOCUS_FRACTION * document_budget))
        target_count = min(max(target_count, _fewest_positions(prompt, length)), budget - (len(prompt) - length))
        starts = even_starts(prompt, length, target_count)
        position_count, open_prompt, quotes = int(starts.sum()), prompt.with_open_system_turn(), None
        if settings.group_focus:
            quotes = build_quotes(open_prompt, min(MAX_FOCUS_TOKENS, budget - position_count), only_query_turn=True)
        dense_count, quote_length = len(prompt) - find_dense_start(open_prompt), len(quotes.token_ids) if quotes else 0
        return Plan(
            starts,
            sparse_prefix_length=max(position_count + quote_length - dense_count, 0),
            quotes=quotes,
            groups=backbone.embed_tokens(prompt.tokens.ids[~starts & ~shift_left(~starts)]),  # each group's last token
            uses_adapter=False,
            merged_states=self._known_states(prompt, starts[:length], backbone),
        )

    def _known_states(self, prompt: Prompt, starts: Tensor, backbone: PreTrainedModel) -> Tensor:
        """A cache keeps those of its latest text, for the next request."""
        ids, known = prompt.tokens.ids[: len(starts)], prompt.known_vectors
        key = STATES, hashlib.sha256(torch.stack([ids, starts.long()]).cpu().numpy().tobytes()).hexdigest()
        if key not in known:
            for earlier in [name for name in known if name[0] == STATES]:
                del known[earlier]
            known[key] = self(self._token_states(ids, backbone), starts)
        return known[key]

    @torch.no_grad()
    def _token_states(self, ids: Tensor, backbone: PreTrainedModel) -> Tensor:
        """[T, D], after the first layers."""
        mask, position_ids = torch.ones_like(ids)[None], torch.arange(len(ids), device=ids.device)[None]
        planner = ExecutionPlanner(backbone, mask, backbone.select_ops(), backbone.can_fuse_layers(), [len(ids)])
        plan = planner.build_prefill_plan(0, len(ids), layer_count=self.config.group_merging["depth"])
        inputs = {"inputs_embeds": backbone.embed_tokens(ids)[None], "position_ids": position_ids, "use_cache": False}
        return backbone(**inputs, execution_plan=plan).last_hidden_state[0]

    def forward(self, states: Tensor, starts: Tensor) -> Tensor:
        """[T, D] -> [G, D]. A group starts as its tokens' mean, and a token that stands alone stays as it is."""
        starts = starts.to(states.device)
        group, width = get_span_indices(starts), states.shape[1]
        sizes = group.bincount()
        slot = (sizes.cumsum(0)[group] - 1 - torch.arange(len(group), device=group.device)).clamp(max=SLOTS - 1)
        means = sum_by_span(states.float(), starts) / sizes[:, None]
        members = means.new_zeros(len(sizes) * SLOTS, width)
        members.index_add_(0, group * SLOTS + slot, nn.functional.rms_norm(states.float(), (width,)))

        is_group = sizes > 1
        pooled, members = (part[is_group].to(states.dtype) for part in (means, members.view(len(sizes), -1)))
        size = pooled.norm(dim=-1, keepdim=True) * (SLOTS * width) ** -0.5
        groups = self.adapter(pooled + size * self.slots(members).to(pooled.device))
        return means.to(states.dtype).index_put((is_group,), groups.to(states))


def _fewest_positions(prompt: Prompt, length: int) -> int:
    """For the prompt's first `length` tokens."""
    free = int((~prompt.protected[:length]).sum())
    return int(prompt.forced_starts[:length].sum()) + free // MAX_MEAN_GROUP


def even_starts(prompt: Prompt, length: int, positions: int) -> Tensor:
    """[N]: the first `length` tokens in at most so many groups, which are about equally hard to guess.

    So "of the" shares a position with a third word, while a digit may have its own.
    """
    tokens = prompt.tokens
    first_bytes = tokens.spellings[tokens.ids.clamp(max=len(tokens.spellings) - 1), 0]
    is_digit = (first_bytes >= ord("0")) & (first_bytes <= ord("9"))
    loads = (tokens.ids.clamp(min=ALPHABET_TOKENS).log() - EASY_LOAD).masked_fill(is_digit, DIGIT_LOAD).cpu().double()
    middles, forced = (loads.cumsum(0) - loads / 2)[:length], prompt.forced_starts.cpu()[:length]

    def starts_at(step: int) -> Tensor:
        group = (middles / LOAD_STEP**step).floor()
        return forced | (group != shift_right(group))

    # A group's load comes in steps, so that a text which grows a little mostly keeps its groups.
    steps = range(math.ceil(math.log(float(loads.sum()), LOAD_STEP)) + 1)
    step = bisect_left(steps, True, key=lambda step: int(starts_at(step).sum()) <= positions)
    return torch.cat([starts_at(step), forced.new_ones(len(prompt) - length)]).to(tokens.ids.device)
