"""From files to examples to tokens."""
