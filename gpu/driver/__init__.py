"""The narrow driver interface and its NVIDIA implementation."""
