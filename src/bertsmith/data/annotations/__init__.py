"""Read what annotation tools write. `exports.py` knows a tool by its table; other formats have a reader here."""
