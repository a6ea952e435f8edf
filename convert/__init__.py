"""Loads models and checkpoints, turns them into Hub-ready folders, and publishes those."""
