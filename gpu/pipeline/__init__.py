"""From a pipeline document to a checked plan. Signatures come in as data; no device is used."""
