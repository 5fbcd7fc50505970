"""Threads, processes and progress: what every layer needs in order to run."""
