"""Reads text and rows, and builds prompts, tasks and their scores from them."""
