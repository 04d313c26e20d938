"""Where checkpoints live on disk: finding them, and replacing them whole or not at all."""
