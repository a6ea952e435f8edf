"""Measures perplexity and recall past the training length."""
