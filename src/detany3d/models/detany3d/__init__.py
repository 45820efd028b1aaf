"""DetAny3D as released: a file per block of the network, and one checkpoint adapter."""
