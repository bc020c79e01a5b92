"""Monocular depth: a depth for each pixel, in the unit of the training maps."""
