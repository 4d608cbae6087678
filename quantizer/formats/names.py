"""The files of an output folder."""

CONFIG, INDEX = "config.json", "model.safetensors.index.json"
MANIFEST, TUNING = "nibblewise.json", "nibblewise_tuning.json"
CARD, SOURCE_CARD = "README.md", "README.source.md"
KERNELS = "kernels"
