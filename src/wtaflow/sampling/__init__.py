"""Guidance, solvers and image generation."""
