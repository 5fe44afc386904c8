"""What faces the user and outlives a worker."""

VERSION = "0.2.0"
