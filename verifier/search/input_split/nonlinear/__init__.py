"""Input splitting on the unrelaxed network, with smooth functions and products."""
