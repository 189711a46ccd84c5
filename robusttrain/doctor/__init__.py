"""Checks of this machine. Only `gpu` and `probe` import torch, and `doctor` runs them apart."""
