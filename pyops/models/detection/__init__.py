"""Object detection: boxes and categories, with or without masks or keypoints."""
