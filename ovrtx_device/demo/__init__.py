"""A sample renderer built on the public API. Start with ``renderer.py``, and copy it: the demo is not a stable API."""
