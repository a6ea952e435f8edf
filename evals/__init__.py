"""Measurements of quality and speed, and their baselines."""
