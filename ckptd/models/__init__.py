"""Models as transformers and PEFT know them: their names, and the directory that engines open."""
