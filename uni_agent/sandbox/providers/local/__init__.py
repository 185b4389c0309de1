"""The `local` provider: bubblewrap, with no daemon."""
