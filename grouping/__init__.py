"""Grouped input: planning a prompt, and running the plan."""
