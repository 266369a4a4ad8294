"""Where algorithms start: a point of finite density, and the peak above it."""
