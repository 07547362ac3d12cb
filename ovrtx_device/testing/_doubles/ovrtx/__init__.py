"""The double of ovrtx: its calling contract in plain Warp, written from its documented behaviour. It is not RTX."""
