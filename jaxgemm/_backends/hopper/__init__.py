"""Pallas Mosaic GPU kernels for Hopper. Only `limits` and `instructions` import without Pallas."""
