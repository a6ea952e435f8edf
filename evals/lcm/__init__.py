"""Measures codecs and predictors."""
