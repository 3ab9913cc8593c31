"""The `tiffin bench` command, which puts load on a running server and explains the results."""
