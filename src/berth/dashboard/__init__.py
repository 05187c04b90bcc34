"""`berth dashboard`: pages that are made on the user's own machine, from what their kubeconfig may read."""
