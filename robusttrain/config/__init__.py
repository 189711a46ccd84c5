"""The config: schema, loading and validation. No torch."""
