"""`ckptd run`: a training command, with a daemon beside it and a save to resume from."""
