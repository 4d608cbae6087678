"""Runs a checkpoint one layer at a time, and scores it as llama.cpp does."""
