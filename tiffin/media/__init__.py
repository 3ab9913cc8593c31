"""Images and sound, in and out. Only the runner decodes them."""
