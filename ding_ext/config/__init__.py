"""Config files, and configs as plain data."""
