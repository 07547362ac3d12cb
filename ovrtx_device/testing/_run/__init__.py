"""Checking a whole program: each of its Python processes watches itself, and leaves a record in one folder."""
