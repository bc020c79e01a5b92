"""The methods that came before the networks. They run on the CPU."""
