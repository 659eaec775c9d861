"""Prompt sets, and the hidden states that a model gives for them."""
