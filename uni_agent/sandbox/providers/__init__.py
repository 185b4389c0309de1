"""The built-in sandbox providers, and the code that they share."""
