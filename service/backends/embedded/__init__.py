"""The embedded model: a small language model in this process."""
