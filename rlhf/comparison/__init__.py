"""Is one model better than another? This reads what runs have stored, and imports no torch."""
