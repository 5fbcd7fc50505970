"""Samples to jobs, run inline, in threads or in helper processes, and assembled into batches."""
