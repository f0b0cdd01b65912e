"""Keeps contexts in a CXDB server equal to the stored rows."""
