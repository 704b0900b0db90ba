"""The trainer, and the jobs that run it: `train`, `plan` and `distill`."""
