"""Which ReLU is split next: the protocol, the leaves of each kind of tree, and the rules."""
