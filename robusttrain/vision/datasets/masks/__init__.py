"""Find images and their masks in a folder, and decide which classes the mask values mean."""
