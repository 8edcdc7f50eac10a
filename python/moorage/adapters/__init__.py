"""One module per library. Each is loaded only after the program has imported its library."""
