"""The public operations: they check arguments and describe a product."""
