"""Top-down pose estimation: the keypoints of people whose boxes are known."""
