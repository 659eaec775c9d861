"""The `persist3` command, with a module for each subcommand."""
