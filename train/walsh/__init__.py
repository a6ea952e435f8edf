"""Trains Walsh models and their baselines."""
