"""Runs a program that may use only the files it is given, and neither the network nor other processes."""
