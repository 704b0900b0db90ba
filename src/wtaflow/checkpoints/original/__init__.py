"""Checkpoints of the original implementations: safe reading, key conversion and strict loading."""
