"""Stream state in SQLite or Redis."""
