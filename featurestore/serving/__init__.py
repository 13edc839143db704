"""Putting a run into an application: encoders and models that stay loaded, packages, and the server."""
