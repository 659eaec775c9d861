"""From labelled prompts to a bundle, and its error rates."""
