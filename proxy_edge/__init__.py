"""Relays agent traffic and spools what it saw."""
