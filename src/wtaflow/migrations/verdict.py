"""Upgrades for verdict.json version 1, which has no many-step result."""

VERDICT_UPGRADES = (lambda record: record | {"many_steps": None},)
