"""Access to the Kubernetes API: requests and watches."""
