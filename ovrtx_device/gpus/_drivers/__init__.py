"""Wrappers for the system libraries that list GPUs, one module for each library.

Each module has a ``probe()`` that returns the fields of a ``Listing`` as plain data. ``_survey`` runs each probe in a
child process. These modules must not import ``ovrtx_device``, because that would load Warp in the child.
"""
