"""From the Hugging Face Hub and back to it."""
