"""A small real-time detector, built from the YOLOX, TOOD, GFL and RTMDet papers."""
