"""Code that all three model families share."""
