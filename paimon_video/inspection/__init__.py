"""Look at a table: what it holds, what is wrong with it, and how fast it reads."""
