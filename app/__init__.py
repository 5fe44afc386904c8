"""What faces the user and outlives a worker."""
