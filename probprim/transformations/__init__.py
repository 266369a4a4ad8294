"""One transformation a file, each a handler for `interpret`."""
