"""Replay a frame's Warp work as a graph, even when the buffer that it fills or reads moves."""

from ovrtx_device.graphs._captured import CapturedFill, CapturedRead, GraphCounts

__all__ = ["CapturedFill", "CapturedRead", "GraphCounts"]
