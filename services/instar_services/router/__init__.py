"""The router: decides which engine serves each request."""
