"""What every dataset reader needs from the disk. Nothing here imports torch."""
