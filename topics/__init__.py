"""Record formats, settings and the Kafka connection: what every other part agrees on."""
