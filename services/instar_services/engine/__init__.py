"""The engine service: samples tokens, and takes pushes between them."""
