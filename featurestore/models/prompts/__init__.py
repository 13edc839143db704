"""From templates and cells to token ids."""
