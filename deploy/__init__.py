"""What ships Tiffin: the build of its bentos, and files for each platform."""
