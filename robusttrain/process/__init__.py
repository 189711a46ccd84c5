"""The fork server, signals, exiting and the rank environment. No torch."""
