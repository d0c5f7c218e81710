"""From sources to text, tokens and batches."""
