"""Trains codecs and predictors for the concept model."""
