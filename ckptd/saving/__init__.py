"""`ckptd.save`: one copy into shared memory, which a helper process then writes."""
