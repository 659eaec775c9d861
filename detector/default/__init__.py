"""The default stream rule."""
