"""Pretrained models that answer prompts: SAM for masks, and CLIP for labels."""
