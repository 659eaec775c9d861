"""Training a circuit breaker: an adapter that cannot go on with a harmful reply."""
