"""The web dashboard: pages rendered on the server, from the query layer that the commands use."""
