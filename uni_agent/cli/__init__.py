"""The `uni-agent` command: arguments in, calls out."""
