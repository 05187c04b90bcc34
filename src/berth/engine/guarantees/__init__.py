"""Which devices does each tenant own?"""
