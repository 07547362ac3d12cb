"""Internals that the hand-offs share: streams, DLPack import, buffer rings, pending operations and lifetimes."""
