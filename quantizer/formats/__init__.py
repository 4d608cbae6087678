"""Our own versioned files, each with its schema. docs/formats.md describes them."""
