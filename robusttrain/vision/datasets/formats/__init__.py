"""A small reader for each label format. `choice` picks one."""
