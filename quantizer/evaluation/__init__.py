"""Perplexity and KL divergence, by llama.cpp's protocol."""

from .scoring import Pass, mean_with_error, per_token, run_pass, score, summarise
from .server import Server
