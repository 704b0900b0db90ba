"""Whole jobs built from the public API: the demo, its assets and the toy."""
