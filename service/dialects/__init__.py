"""API dialects."""
