"""`ckptd jobs`."""
