"""Support for diffusers networks, pipelines and schedulers in `wrap` and `load`."""
