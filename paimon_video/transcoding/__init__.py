"""A training copy of a table, with its videos at another size, codec and GOP."""
