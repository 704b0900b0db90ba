"""Devices, precision, distributed helpers, counter-based random numbers and progress bars."""
