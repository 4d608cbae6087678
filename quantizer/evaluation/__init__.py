"""Perplexity and KL divergence, by llama.cpp's protocol."""

from .scoring import run_pass, score
from .server import Server
