"""One thin module a command. Each offers it as `command`."""
