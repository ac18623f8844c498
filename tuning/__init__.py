"""Workloads and the benchmark against peers."""
