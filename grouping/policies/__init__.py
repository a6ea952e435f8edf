"""The grouping policies."""
