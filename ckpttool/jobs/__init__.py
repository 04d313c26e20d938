"""What the commands do, as functions from paths to results."""
