"""The quality, latency, memory and size of an exported file."""
