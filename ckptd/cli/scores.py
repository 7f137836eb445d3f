"""`ckptd score` and `ckptd evaluate`."""
