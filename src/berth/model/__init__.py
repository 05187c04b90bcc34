"""Values: quantities, GPU links, nodes, topology, gangs and reasons."""
