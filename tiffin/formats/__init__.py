"""Reads and writes request bodies and files in the forms that people save them in, without any HTTP."""
