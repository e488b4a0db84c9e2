"""A member on a host of its own: the sockets, disk, chain and threads around a replica."""
