"""Where a table lives: in memory, in a local folder or in S3."""
