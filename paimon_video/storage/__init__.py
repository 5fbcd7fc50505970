"""Byte ranges from disk and object stores. A local read needs neither Arrow nor pypaimon."""
