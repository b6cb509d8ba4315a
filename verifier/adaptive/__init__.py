"""The worst-case computation of networks that skip blocks or stop early."""
