"""vLLM's offline interface, over a runner of our own."""

from tiffin.llm.model import LLM

__all__ = ["LLM"]
