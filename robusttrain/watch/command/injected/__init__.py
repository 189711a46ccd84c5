"""The code that runs inside a watched job: Python 3.8 or newer, and the standard library alone."""
