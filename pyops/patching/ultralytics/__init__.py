"""Swaps for Ultralytics' YOLO models, and the predictors and validators that they build."""
