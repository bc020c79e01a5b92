"""Swaps for torchvision. Each file of this folder lists its own in `SWAPS`."""
