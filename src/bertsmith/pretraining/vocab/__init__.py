"""Tokenizers for a new model: trained on the corpus, or made from a word list or word vectors."""
