"""Batches for a training loop, filled by threads."""
