"""A starting set of published prompts, fetched from where their authors keep them."""
