"""What every command shares: flags, messages, atomic files and devices."""
