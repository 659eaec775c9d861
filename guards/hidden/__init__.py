"""Guards that read hidden states."""
