"""What outlives the server, in SQLite or PostgreSQL."""
