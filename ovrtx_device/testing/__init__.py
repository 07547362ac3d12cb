"""Test tools for renderers built on Warp, ovrtx and ovstage."""
