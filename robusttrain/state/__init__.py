"""Find, copy and restore the state that a user's code changes during a run."""
