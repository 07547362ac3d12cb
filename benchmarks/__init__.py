"""The library beside hand-written glue. Run it with ``make bench``, or ``python -m benchmarks --help``."""
