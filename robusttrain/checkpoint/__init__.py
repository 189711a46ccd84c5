"""Save, verify and restore checkpoints and weights."""
