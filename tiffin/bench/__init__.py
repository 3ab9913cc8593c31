"""`tiffin bench`: loads a running server, and says what its answers show."""
