"""The default optimizer and schedule, EMA, freezing and precision."""
