"""Embedding tables sharded across ranks, with no front end's types in them."""
