"""Values: quantities, GPU links, hosts, topology, gangs and reasons."""
