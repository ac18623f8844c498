"""The JAX primitive under every operation."""
