"""The vLLM plug-in. All use of vLLM's internals lies in this package."""


def register() -> None:
    """vLLM calls this in each of its processes, through the `vllm.general_plugins` entry point."""
    from . import config
