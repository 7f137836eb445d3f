"""More than one machine: a catalog in etcd, copies on peers, and an object store."""
