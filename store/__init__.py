"""Reads and writes what lies on disk or on the Hub, for every family."""
