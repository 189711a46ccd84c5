"""What detection makes of the labels: repaired boxes, in arrays."""
