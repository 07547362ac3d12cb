"""Checks a whole program. Each of its Python processes checks itself, and writes a record to a shared folder."""
