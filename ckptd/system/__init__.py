"""The operating system and libraries, wrapped. Nothing here knows of checkpoints."""
