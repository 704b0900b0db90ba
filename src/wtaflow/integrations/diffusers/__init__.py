"""Text-to-image pipelines of diffusers: `adapt`, `attach`, `estimate_memory` and `compare_diversity`."""
