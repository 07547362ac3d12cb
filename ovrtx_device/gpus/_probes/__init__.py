"""One file for each library that lists GPUs. ``probe()`` returns the fields of a ``Listing`` as plain data.

Each runs in a process of its own (see ``_survey``) and imports nothing of this package, which would load Warp.
"""
