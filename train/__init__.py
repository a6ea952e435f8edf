"""Data preparation and training, on transformers' Trainer."""
