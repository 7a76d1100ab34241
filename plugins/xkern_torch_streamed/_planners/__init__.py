"""One module for each primitive that this backend offers, with its `plan`."""
