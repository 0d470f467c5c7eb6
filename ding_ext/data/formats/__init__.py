"""Files: finding them, a reader for each format, and writers."""
