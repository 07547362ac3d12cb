"""The package's one wrapper for each system library that lists GPUs.

Each module has a ``probe()`` that returns the fields of a ``Listing`` as plain data. ``_survey`` runs it in a process
of its own, so these modules import nothing of this package, which would load Warp.
"""
