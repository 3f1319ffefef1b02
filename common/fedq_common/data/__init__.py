"""Reading examples from files and dividing them among clients."""
