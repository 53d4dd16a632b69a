"""Local and S3 paths, atomic writes, leases and the formats of stored files."""
