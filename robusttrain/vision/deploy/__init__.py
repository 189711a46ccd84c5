"""What `check`, `predict` and `export` do. Only this package imports the tasks."""
