"""The `docker` provider, for Docker and Podman."""
