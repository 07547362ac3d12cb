"""Simulates CUDA GPUs for Warp and torch on the CPU."""
