"""Answers one request after another, from documents that were read before: for `serve` and `chat`."""
