"""Ways into other frameworks. Each needs its framework installed."""
