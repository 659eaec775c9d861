"""The paper's monitors."""
