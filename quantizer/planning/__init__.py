"""From headers and options to every output tensor's scheme, file and offset."""
