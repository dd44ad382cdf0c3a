"""How sequences are laid out for one forward pass, and which tokens attend to which."""
