"""Which work happens before which, and the reports of what does not. It runs no work itself."""
