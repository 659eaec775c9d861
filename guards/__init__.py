"""Checks of one prompt, conversation or reply."""
