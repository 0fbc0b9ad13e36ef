"""The torus: links, and the collectives that travel on them."""
