"""A sample renderer on the public API, to read and to copy: start with ``renderer.py``. Not itself a stable API."""
