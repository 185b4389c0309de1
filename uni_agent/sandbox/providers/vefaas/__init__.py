"""The `vefaas` provider: Volcengine's SDK for the life of a sandbox, and swe-rex for what runs in it."""
