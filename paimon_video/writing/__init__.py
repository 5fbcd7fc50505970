"""Imports: one writer, and a module for each kind of input."""
