"""GPUs that run on the CPU."""
