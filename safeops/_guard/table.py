"""Every stock op that the guard covers."""

from safeops._guard import labels, lookups, moves, rules_on_data

RULES = (*moves.RULES, *lookups.RULES, *labels.RULES, *rules_on_data.RULES)
