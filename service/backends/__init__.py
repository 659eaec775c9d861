"""Where hidden states come from."""
