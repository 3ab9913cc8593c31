"""Bodies and files as people save them, free of HTTP."""
