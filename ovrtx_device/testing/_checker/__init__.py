"""Watches a program on real GPUs, and checks its work with the same ordering code that the simulation uses."""
