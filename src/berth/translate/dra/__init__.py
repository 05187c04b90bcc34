"""Dynamic Resource Allocation: what drivers publish, what claims ask for, and how an allocation is written."""
