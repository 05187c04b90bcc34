"""What a Node's labels and ResourceSlices say of its devices and its place in the network."""
