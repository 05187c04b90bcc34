"""What `up --busy` adds: generated teams, their past week, and a flow of their jobs."""
