"""From a parsed request to a decision."""
