# Not shipped. It lets type checkers resolve the relative imports between the top-level folders.
