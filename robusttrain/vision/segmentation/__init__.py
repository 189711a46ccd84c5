"""Semantic segmentation: datasets, DeepLabV3+, losses, scores and inference."""
