"""Neighbor graphs and local patches over the landmarks, and the input and output types of a method."""
