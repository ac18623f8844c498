"""Products with epilogues: the primitive, its derivative and its lowering."""
