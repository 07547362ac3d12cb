"""Watches a program on its real GPUs, and feeds what it does to the same ordering code as the simulation."""
