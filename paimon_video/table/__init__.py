"""All reading through pypaimon: pin a snapshot, scan it once, fetch byte ranges."""
