"""A module for each view. Each turns a query into the values of the template of the same name."""
