"""`uni-agent view`: a read-only web page over a log folder."""
