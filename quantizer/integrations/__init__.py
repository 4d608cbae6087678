"""Adapters that serve our outputs in other programs."""
