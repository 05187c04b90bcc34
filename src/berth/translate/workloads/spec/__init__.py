"""What one pod spec or Job asks for."""
