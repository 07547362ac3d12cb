"""Renderers to copy."""
