"""What a table's columns and label cells mean."""
