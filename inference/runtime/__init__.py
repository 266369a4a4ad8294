"""What every algorithm runs on: compilation, the host loop, devices and random numbers."""
