"""Sites, staging, and the one walker on which every transformation is written."""
