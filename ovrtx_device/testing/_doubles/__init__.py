"""Doubles for ovrtx and ovstage. Nothing here is imported until a test asks for them."""
