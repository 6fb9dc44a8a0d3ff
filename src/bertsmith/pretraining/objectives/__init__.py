"""The pretraining objectives: their edits to the text, their labels and their heads."""
