"""The stages that turn raw records into rows, and their two runners."""
