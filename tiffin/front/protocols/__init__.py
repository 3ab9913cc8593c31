"""Each module turns the requests of one protocol into ours, and our results into its responses."""
