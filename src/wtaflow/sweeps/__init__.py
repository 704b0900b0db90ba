"""Measuring many sampling settings of a model: grids, search, rows, reports and code analyses."""
