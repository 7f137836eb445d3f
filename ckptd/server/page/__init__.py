"""The status page. `views.py` has its routes, and docs/page.md describes it."""
