"""Guards that read the text of a prompt."""
