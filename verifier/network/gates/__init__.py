"""Analysis of networks whose computation depends on gate decisions."""
