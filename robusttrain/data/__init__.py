"""Sampling, seeding and loaders."""
