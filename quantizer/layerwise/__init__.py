"""Runs a checkpoint in transformers, with one layer in memory at a time."""
