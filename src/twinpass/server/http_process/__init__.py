"""The half of the server that speaks HTTP. It runs in a child process and imports no torch."""
