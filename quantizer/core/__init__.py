"""Errors, options, results and small helpers. Every other part may import these."""
