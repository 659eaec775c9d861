"""Relaying a reply, and inspecting it on the way."""
