"""Finds modes of p[g] that the particles have lost, and brings them back."""
