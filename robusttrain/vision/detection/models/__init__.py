"""The detectors, each behind the one interface of `base.DetectionModel`."""
