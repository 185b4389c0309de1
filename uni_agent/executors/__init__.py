"""Where attempts run: in this process, or on Ray workers."""
