"""One pass over the bytes, the load test, and the verdict that follows from them."""
