"""Record formats, settings and the Kafka connection: what every other part agrees on."""

VERSION = "0.1.0"  # of turnlog itself; each format has its own
