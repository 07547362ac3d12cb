"""Splits a tiled render into one image for each camera."""
