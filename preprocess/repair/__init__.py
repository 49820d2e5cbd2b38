"""Conversion of arbitrary surfaces to closed manifolds."""
