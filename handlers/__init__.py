"""The per-task pipelines. The registry imports each module here as `tiffin.handlers.<name>`."""
