"""Swaps for transformers. Each file of this folder lists its own in `SWAPS`."""
