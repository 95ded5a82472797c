"""Writing detections in the formats of the labelling tools, so that people can correct them there."""
