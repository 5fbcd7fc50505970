"""Bytes to packet tables. Knows no Paimon table and no torch."""
