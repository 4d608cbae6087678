"""One file per kind of scheme. Each lists its schemes in `SCHEMES`."""
