"""Talking to a daemon and fetching from it. `loading` and `following` build on that."""
