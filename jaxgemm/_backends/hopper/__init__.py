"""Pallas Mosaic GPU kernels for Hopper. Only `limits` imports without Pallas."""
