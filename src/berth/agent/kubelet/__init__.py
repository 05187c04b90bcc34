"""The kubelet's gRPC protocols. The `_pb2` files are generated: run `python -m tests.agent.generate_protocol`."""
