"""Each command's path through source, plan, workers and writer."""
