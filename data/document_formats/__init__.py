"""Converts document formats to text. Each module imports libraries of the `documents` extra."""
