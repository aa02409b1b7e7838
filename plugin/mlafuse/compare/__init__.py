"""`mlafuse compare`: two running servers' answers and times, side by side."""
