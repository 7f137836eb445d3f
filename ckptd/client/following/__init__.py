"""`ckptd follow`: keeping a link, and the engines that read it, at a ref's newest version."""
