"""Frozen encoders and decoders between images and the space that a model works in."""
