"""Running a JAX program on symbols in place of numbers, to learn what each element of its result is made of.

Numbers would miss what a program does at only one position, or only above a threshold. Symbols take every branch.
"""
