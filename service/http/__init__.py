"""HTTP in both directions: the callers' port, and the servers that we call."""
