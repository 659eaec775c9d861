"""The running proxy."""
