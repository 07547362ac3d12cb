"""What every hand-off is built from: streams, DLPack, the ring of buffers, operations and lifetimes."""
