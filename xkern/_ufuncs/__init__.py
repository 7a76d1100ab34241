"""User-defined ufuncs and gufuncs: their typing, their calls, and what backends share for them."""
