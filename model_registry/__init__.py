"""What a checkpoint's tensor is. Families are data: see docs/families.md. There is no Python API here."""
