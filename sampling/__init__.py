"""What sample.py plugs in: filters, text in and out, the checks on the cache, and --copied."""
