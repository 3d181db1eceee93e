"""A few verified rows: what they teach about the rest, and which to verify next."""
