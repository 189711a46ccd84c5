"""The run folder: paths, lock, atomic writes, logs and the console. No torch."""
