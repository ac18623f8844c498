"""Pallas Mosaic GPU kernels for Hopper. Only `geometry`, `instructions` and `limits` import without Pallas."""
