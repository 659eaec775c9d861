"""Linear heads on a model's states: fitting them, and pooling their scores over a prompt."""
