"""Checkpoints that rank 0 alone writes, that are whole or absent, and that load on any number of ranks."""
