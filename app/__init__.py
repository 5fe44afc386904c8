"""What faces the user and outlives a worker."""

VERSION = "0.1.0"
