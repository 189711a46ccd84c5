"""Read box labels: `formats` picks a reader, and `scan` checks, splits and packs its result."""
