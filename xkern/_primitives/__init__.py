"""The primitives: what backends offer, each with its reference and its derivative."""
