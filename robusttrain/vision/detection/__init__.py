"""Object detection: datasets, augmentation, models and COCO scoring."""
