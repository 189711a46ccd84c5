"""Detection in clips, with a memory of the instances from earlier frames."""
