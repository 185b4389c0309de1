"""`uni-agent serve`: a Service behind HTTP, for trainers in any language. See docs/serve.md."""
