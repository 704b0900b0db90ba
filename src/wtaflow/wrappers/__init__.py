"""Any `nn.Module` as a backbone."""
