"""The code that the handlers of language models share."""
