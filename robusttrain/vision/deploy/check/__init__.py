"""`robusttrain check`: look at a trainer's data before any time is spent training on it."""
