"""The NVIDIA driver on this node: where it is, the CDI spec that hands it to containers, and when to let go of it."""
