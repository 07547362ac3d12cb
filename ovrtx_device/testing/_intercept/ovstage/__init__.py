"""The wrappers round real ovstage."""
