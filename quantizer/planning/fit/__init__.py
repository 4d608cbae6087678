"""Chooses the schemes that give the least error in the room that there is."""
