"""Image and tensor datasets, class matching, and prepared shards."""
