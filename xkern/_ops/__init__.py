"""The public operations: they check arguments and call primitives."""
