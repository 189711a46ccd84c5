"""The Trainer, its loop, the step and evaluation."""
