"""The primitives of an expert layer: sorting tokens by expert, and the layer around its chain of stages."""
