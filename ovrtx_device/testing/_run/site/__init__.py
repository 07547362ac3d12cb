"""The folder that a checked program has on its PYTHONPATH."""
