"""`berth recorder`: keeps every run in a database, and answers for history and usage."""
