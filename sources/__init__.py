"""Sources other than the relay. Each redacts what it finds, and spools it as raw records."""
