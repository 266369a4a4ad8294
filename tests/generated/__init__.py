"""Random models, written in many spellings and compared with an independent oracle."""
