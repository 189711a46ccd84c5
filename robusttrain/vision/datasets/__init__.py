"""Read datasets in place, for every task. `collection` is the way in. Nothing imports torch."""
