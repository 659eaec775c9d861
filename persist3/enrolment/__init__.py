"""Learning from prompts that an operator has confirmed as attacks or marked honest."""
