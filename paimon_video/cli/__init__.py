"""The `paimon-video` command."""
