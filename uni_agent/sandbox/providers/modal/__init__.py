"""The `modal` provider, on the async API of the official SDK."""
