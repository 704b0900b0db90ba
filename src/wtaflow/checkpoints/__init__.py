"""Model and run directories, the Hub, presets, and importers of other libraries' checkpoints."""
