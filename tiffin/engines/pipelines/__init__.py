"""Models that their library's own code runs, in passes that callers share. Nothing here shapes an export."""
