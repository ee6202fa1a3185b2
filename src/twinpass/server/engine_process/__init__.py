"""The half of the server that runs beside the engine, in the process that holds the model."""
