"""Panoptic segmentation: one partition of a photo into things and stuff."""
