"""What the store keeps beside vectors: tables, tags, runs and model settings."""
