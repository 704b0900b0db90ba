"""The components of a model: flow, backbone interface, conditioner and image format."""
