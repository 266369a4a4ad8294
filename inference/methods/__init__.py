"""Methods from recent papers. Each is one file, which imports only what a user could."""
