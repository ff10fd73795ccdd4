"""How many workers a service should have. Whoever started it makes that so."""
