"""Entropic optimal transport: costs, the solver, its derivatives and barycenters."""
