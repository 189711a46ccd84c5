"""Object detection: readers, augmentation, models and COCO scoring."""
