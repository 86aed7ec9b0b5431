"""The stores whose search and add are compared, each with the same records for every tenant."""
