"""Where the volumes of a pod let it run."""
