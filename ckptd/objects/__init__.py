"""Saved objects, whatever held them: picking a part, building it, and writing it out."""
