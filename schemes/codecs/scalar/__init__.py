"""A table or integer code for each weight, and a searched scale for each group. `reference` specifies the search."""
