"""Checks of this machine. Only `gpu` and `probe` import torch; `doctor` runs them in children."""
