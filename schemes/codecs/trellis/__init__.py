"""Trellis-coded quantization with a bitshift trellis, after QTIP (Tseng, Sun, Hou and De Sa, 2024)."""
