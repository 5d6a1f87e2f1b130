"""How a fault reaches the user: exceptions, options, call sites and text."""
