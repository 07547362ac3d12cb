"""The test double of ovrtx. It queues real work on Warp streams, and ``_ordering`` checks that work for races."""
