"""Prepares data for a grouped model, and trains it."""
