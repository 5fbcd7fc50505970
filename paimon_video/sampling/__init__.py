"""Which rows make a sample, and in which order samples come. NumPy only."""
