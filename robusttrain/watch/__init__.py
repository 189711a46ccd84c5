"""Heartbeats, resources and diagnosis. No torch."""
