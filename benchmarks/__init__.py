"""Checks and times jax_tilereduce beside jax.numpy and its fastest peers. See `python -m benchmarks --help`."""
