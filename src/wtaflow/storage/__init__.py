"""Atomic writes, job directories, output manifests, digests, tensor files and versioned records."""
