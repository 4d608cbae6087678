"""Measures a model's inputs on a small sample, one layer at a time."""
