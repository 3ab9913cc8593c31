"""What Tiffin needs from the operating system: cores, memory, processes, folders and logs."""
