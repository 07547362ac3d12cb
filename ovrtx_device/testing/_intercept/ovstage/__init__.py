"""Wraps real ovstage, to log its calls, check their ordering and run it on simulated GPUs."""
