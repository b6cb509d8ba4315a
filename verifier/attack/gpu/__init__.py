"""The projected gradient descent of attack/descent.py on a GPU, for ReLU networks."""
