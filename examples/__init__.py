"""Example renderers to copy into your own project."""
