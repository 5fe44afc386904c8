"""What every process of ours needs: a safe start, and short pauses for its other threads."""
