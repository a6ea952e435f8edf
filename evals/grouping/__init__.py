"""Scores a grouped model's replies, beside baselines."""
