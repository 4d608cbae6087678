"""A checkpoint, in a folder or on the Hub, seen as logical tensors."""
