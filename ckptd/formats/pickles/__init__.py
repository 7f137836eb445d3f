"""Pickles read as data: nothing that they name is ever imported or called."""
