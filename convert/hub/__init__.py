"""Publishes a model, with a card that says where it came from."""
