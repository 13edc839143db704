"""Building a checkpoint's network: its class, its depth, its weights and their memory."""
