"""What the handlers of language models share."""
