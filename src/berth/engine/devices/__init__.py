"""Which devices of one node does a pod get?"""
