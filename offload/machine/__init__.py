"""What the model runs on: devices, processes, memory limits and the terminal."""
