"""Tracks which GPU work is ordered before which, and reports races. Nothing here runs GPU work."""
