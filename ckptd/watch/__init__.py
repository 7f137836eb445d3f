"""Noticing that something changed. Events are hints to look now; the scan is the truth."""
