"""`robusttrain verify`: short recorded runs of a trainer, and the comparison of their records."""
