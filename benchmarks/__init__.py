"""Speed as ratios to peers in one run. See docs/performance.md."""
