"""Proposes the next tokens by finding the sequence's last tokens earlier in it (prompt lookup; Saxena, 2023)."""

import numpy as np

MIN_MATCH_LENGTH, MAX_MATCH_LENGTH = 3, 8


def propose_draft(token_ids: np.ndarray) -> list[int]:
    """Return what followed the latest, longest match. A longer match is more reliable, so its draft is longer."""
    match_ends, match_length = np.flatnonzero(token_ids[:-1] == token_ids[-1]), 1
    while match_length < MAX_MATCH_LENGTH:
        candidates = match_ends[match_ends >= match_length]
        if not len(candidates):
            break
        if not len(candidates := candidates[token_ids[candidates - match_length] == token_ids[-1 - match_length]]):
            break
        match_ends, match_length = candidates, match_length + 1
    if match_length < MIN_MATCH_LENGTH:
        return []
    return token_ids[match_ends[-1] + 1 :][: match_length - 1].tolist()
