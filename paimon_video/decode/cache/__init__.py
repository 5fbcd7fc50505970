"""Decoded frames and packet tables on local disk."""
