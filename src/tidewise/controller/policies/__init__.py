"""Policies: their versions, their files, the rules that they come to, and the client of the `policy` commands."""
