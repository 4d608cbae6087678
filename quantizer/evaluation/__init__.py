"""Perplexity and KL divergence, by llama.cpp's protocol."""
