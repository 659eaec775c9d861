"""One file for each subcommand. Heavy imports stay inside functions, to start fast."""
