"""The `relevance` policy.

- Without a budget it drops nothing: the document attends sparsely, and its best passages get the focus.
- With a budget it selects: sentences that match the query keep their tokens, and the rest are pooled.

S segments.
"""

from dataclasses import replace

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from ...common.tensor_ops import get_span_indices, shift_left, shift_right, sum_by_span
from ..configuration import GroupSettings
from ..focus import MAX_FOCUS_TOKENS, build_quotes, compute_focus_bias, find_document_end, find_query_start
from ..plan import Plan, Policy
from ..retrieval.prompt_parser import Prompt
from ..retrieval.scoring import Matches, match_request
from ..retrieval.structure import standing_units, with_context

# Selection, chosen on SQuAD's training set, and on generated logs, JSON and code.
CONVERSATION_PRIORITY, STANDING_PRIORITY = 0.6, 2.0  # where the best match has 1
# A small model answers better without weak matches, so they fold even if the budget has room. A low ratio is taken as
# a wish to keep much.
CUTOFF, CUTOFF_LEAST_RATIO = 0.4, 6

COMPLETION_POSITIONS = 128  # of the context length, which quotes leave free
# If no query follows the document, this many of the last positions attend densely.
MIN_DENSE_POSITIONS = 24


class RelevancePolicy(Policy):
    quotes_focus = False  # for an engine that cannot apply an attention bias

    def __init__(self, config: PreTrainedConfig, backbone_layer: nn.Module, adapter_class: type[nn.Module]) -> None:
        super().__init__()
        self.config = config

    def plan(self, prompt: Prompt, settings: GroupSettings, budget: int | None, backbone: PreTrainedModel) -> Plan:
        if budget is None:
            return self._plan_sparse_prefill(prompt.with_open_system_turn(), settings.group_focus)
        unit = get_span_indices(prompt.units)
        lengths, room = unit.bincount(), budget - int(prompt.forced_starts.sum())
        kept = select(prompt, lengths, room, settings.group_ratio)[unit]
        starts = prompt.forced_starts | kept | shift_right(kept)
        return Plan.from_groups(starts, self.fold(prompt, starts, backbone.embed_tokens))

    def _plan_sparse_prefill(self, prompt: Prompt, has_focus: bool) -> Plan:
        plan = replace(Plan.keep_all(prompt.tokens.ids), sparse_prefix_length=find_dense_start(prompt))
        if has_focus and self.quotes_focus:
            free_positions = self.config.context_window - len(prompt) - COMPLETION_POSITIONS
            return replace(plan, quotes=build_quotes(prompt, min(MAX_FOCUS_TOKENS, free_positions)))
        return replace(plan, focus_bias=compute_focus_bias(prompt)) if has_focus else plan

    def fold(self, prompt: Prompt, starts: Tensor, embed: nn.Module) -> Tensor:
        """Each group as " ...", moved by how its mean differs from the prompt's.

        A plain mean of many embeddings is far from every real token, and wrecks the reply.
        """
        means = nn.functional.embedding_bag(prompt.embedding_rows, prompt.distinct_embeddings, starts.nonzero()[:, 0])
        if not self.config.group_anchor_ids:
            return means
        anchor = embed(prompt.tokens.ids.new_tensor(self.config.group_anchor_ids)).float().mean(0)
        return anchor + means - prompt.mean_embedding


def _seeks_a_part(matches: Matches, ratio: float | str) -> bool:
    """With room for much of the text, a faint hint is not worth giving up its opening."""
    return matches.hints_clearly if ratio != "fit" and float(ratio) < CUTOFF_LEAST_RATIO else matches.hints


def select(prompt: Prompt, sizes: Tensor, room: int, ratio: float | str) -> Tensor:
    """[S]: the units to keep. Their `sizes` and the `room` count a folded stretch as 1."""
    matches = match_request(prompt)
    if not _seeks_a_part(matches, ratio):  # then the opening says most
        matches = matches._replace(priority=torch.linspace(1, 0, len(sizes), device=sizes.device), points=False)
    free, standing = ~prompt.protected[prompt.units], standing_units(prompt, sizes, room)
    conversation = sum_by_span(prompt.conversation.long(), prompt.units) > 0
    priority = with_context(prompt, matches.priority * free)
    is_high_ratio = ratio != "fit" and float(ratio) >= CUTOFF_LEAST_RATIO
    cuts_off = matches.points and is_high_ratio and not matches.is_by_meaning
    wanted = (priority >= CUTOFF) | conversation | standing if cuts_off else free
    priority = torch.maximum(priority, CONVERSATION_PRIORITY * conversation) + STANDING_PRIORITY * standing
    return keep_best(priority, sizes, free, wanted, room)


def keep_best(priority: Tensor, lengths: Tensor, free: Tensor, wanted: Tensor, room: int) -> Tensor:
    """The best wanted units that fit in `room` positions more than folding everything would take."""
    eligible = free & wanted & (lengths <= room)
    order = priority.masked_fill(~eligible, -torch.inf).argsort(descending=True, stable=True)
    rank = order.argsort()
    # Keeping a unit splits its folded stretch in two, shortens it, or removes it.
    folded_sides = sum((shift(free) & (shift(rank) > rank)).long() for shift in (shift_right, shift_left))
    cost = (lengths + folded_sides - 1)[order].cumsum(0)
    return eligible & (cost <= room)[rank]


def find_dense_start(prompt: Prompt) -> int:
    """Return the index of the first token that attends densely."""
    # A start that does not depend on the query's length lets a later query reuse the entire document.
    if (query_start := find_query_start(prompt)) is not None:
        return query_start
    return max(min(find_document_end(prompt), len(prompt) - MIN_DENSE_POSITIONS), 0)
