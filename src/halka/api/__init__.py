"""The public calls. Each is a thin layer over the packages below it."""
