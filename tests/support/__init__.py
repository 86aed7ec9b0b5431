"""What the end-to-end tests share: processes, HTTP helpers and sample data."""
