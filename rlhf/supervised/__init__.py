"""Learning from written responses: demonstrations and preference pairs."""
