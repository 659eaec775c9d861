"""The command, and the offline jobs behind it."""
