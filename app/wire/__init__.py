"""The forms in which tensors and replays cross HTTP. Pure: bytes in, bytes out."""
