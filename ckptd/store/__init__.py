"""Verdicts and mirrors: on disk, in memory, which to keep, and which one a ref means."""
