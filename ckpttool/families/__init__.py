"""Kinds of model: their options, networks and losses."""
