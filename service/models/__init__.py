"""Bundles, and the models that are served with them."""
