"""Products with epilogues: the primitive, its derivative and its lowering."""

from jaxgemm._fused import linear  # noqa: F401  It registers the derivative.
