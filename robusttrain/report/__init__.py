"""Progress, metrics writers and the HTML report."""
