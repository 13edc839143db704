"""From templates and cells to token ids. Packages run this too, so importing it loads no torch or transformers."""
