"""The node side of sparkfleet: the expert runtime, its vLLM plugin and the node agent."""
