"""A thin layer round the Python calls of ovstage and ovrtx, which tells a watcher what each one touches."""
