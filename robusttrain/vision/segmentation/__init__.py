"""Semantic segmentation: readers, DeepLabV3+, losses, scores and prediction."""
