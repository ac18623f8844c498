"""Turns a problem into a plan."""
