"""Work out what a table's columns and label cells mean."""
