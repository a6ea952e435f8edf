"""Accepted values of the named settings. This module does not import torch, so `--help` can use it."""

import os

NAMED_RATIOS = ("auto", "fit")
POLICY_NAMES = ("relevance", "learned", "words")
PREDICTOR_NAMES = ("token-loss", "base", "one-tower", "two-tower", "quantised")
SPLITTER_NAMES = ("rules", "sat")
CODEC_NAMES = ("small", "sonar")
# Small, multilingual, trained for retrieval, and under the Apache licence.
DEFAULT_ENCODER, NO_ENCODER = "ibm-granite/granite-embedding-107m-multilingual", "none"


def default_encoder() -> str:
    return os.environ.get("LONGREACH_ENCODER") or DEFAULT_ENCODER
