"""Wraps the Python calls of ovstage and ovrtx, to log each call and report its memory accesses to a watcher."""
