"""What algorithms return, with summaries, warnings, ArviZ's groups and saved files."""
