"""Finds the query in a prompt, and scores the document against it."""
