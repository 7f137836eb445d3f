"""The words that every stage shares: reports, findings, manifests and errors."""
