"""One measurement a module. The commands above this folder list them."""
