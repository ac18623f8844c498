"""Turns elementwise JAX functions into functions of one element, and differentiates those."""
