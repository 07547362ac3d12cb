"""The stand-in for ovrtx. It works on real streams, and leaves judging their order to ``_ordering``."""
