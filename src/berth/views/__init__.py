"""Maps and tables for the terminal."""
