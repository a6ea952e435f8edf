"""Times each feature beside its rival."""
