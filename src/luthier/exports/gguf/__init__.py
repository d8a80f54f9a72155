"""GGUF files for llama.cpp and Ollama, written without a checkout of either."""
