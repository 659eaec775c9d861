"""Checks of what the model writes."""
