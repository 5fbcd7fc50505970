"""Helper processes, which decode into memory that they share with the trainer."""
