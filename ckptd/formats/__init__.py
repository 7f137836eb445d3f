"""From bytes to a description and a CPU plan. No torch, and no code from the file, runs here."""
