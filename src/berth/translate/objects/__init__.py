"""The API types that Berth reads, and the names that it uses in them."""
