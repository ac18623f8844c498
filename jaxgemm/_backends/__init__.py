"""The code that runs a planned product."""
