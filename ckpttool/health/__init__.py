"""What is wrong with a stored checkpoint."""
