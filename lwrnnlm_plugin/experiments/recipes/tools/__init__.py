"""Data preparation and result tables for the recipes.

A module's ``main`` is a click command, which ``cli.recipe_step`` runs by module name.
"""
