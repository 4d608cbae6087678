"""Runs a checkpoint in transformers."""
