"""Builds an output folder so that it is either visibly unfinished or whole."""
