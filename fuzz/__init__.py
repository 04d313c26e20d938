"""Coverage-guided fuzzing of the parsers that ckpt has of its own. docs/limits.md gives the command."""
