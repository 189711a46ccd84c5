"""What segmentation makes of the labels: masks, and the classes that their values mean."""
