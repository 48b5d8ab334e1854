"""GGUF files for llama.cpp: writing them, running them, and checking that they are the model."""
