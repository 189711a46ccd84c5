"""Start, supervise and restart processes."""
