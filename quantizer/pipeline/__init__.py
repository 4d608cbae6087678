"""A quantization run. `stages` lists its steps in order."""
