"""Checks that two results agree, and that replicas have stayed the same."""
