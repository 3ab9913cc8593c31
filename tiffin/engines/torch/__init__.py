"""Models as the reference libraries load them."""
