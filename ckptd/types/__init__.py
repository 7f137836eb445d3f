"""The values that every stage shares: reports, findings, manifests and errors. No I/O."""
