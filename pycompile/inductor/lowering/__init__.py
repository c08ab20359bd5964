"""From primitives to loop nests."""
