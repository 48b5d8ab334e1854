"""Meeting a budget."""
