"""Wrappers round the Python calls of ovstage and ovrtx. They record each call, and tell a watcher what it touches."""
