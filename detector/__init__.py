"""Source models, conformal p-values, sequential monitors and thresholds. NumPy only."""
