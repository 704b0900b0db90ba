"""Competitive Flow Matching: post-train a flow generator so that K random codes compete for each target."""

import lazy_loader

__version__ = "0.5.0"

# __init__.pyi lists the public names. Each is imported on first use, so `wtaflow --help` skips PyTorch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
