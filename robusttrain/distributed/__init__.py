"""Process groups and every collective."""
